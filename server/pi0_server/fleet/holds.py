"""The operators' standing orders. They also cover robots that join later."""


class Holds:
    """A reason is a hold, and None is none. The latest order that covers a robot decides."""

    def __init__(self) -> None:
        self._for_all: str | None = None
        self._by_name: dict[str, str | None] = {}

    def set(self, name: str | None, reason: str | None) -> None:
        """With no name, for all robots."""
        if name is None:
            self._for_all, self._by_name = reason, {}
        else:
            self._by_name[name] = reason

    def reason_for(self, name: str) -> str | None:
        return self._by_name.get(name, self._for_all)
