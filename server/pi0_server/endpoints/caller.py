"""Who is at the other end of a stream."""

from dataclasses import dataclass, field

from pi0_server.access.access import ANONYMOUS


@dataclass(frozen=True)
class Caller:
    peer: str
    holder: str  # its token's name
    authorization: str | None = field(repr=False)
    is_operator: bool

    @property
    def name(self) -> str:
        """For a robot that gives none. A token with no name is known only by its line."""
        has_name = self.holder != ANONYMOUS and not self.holder.startswith("line ")
        return self.holder if has_name else self.peer.rpartition(":")[0].strip("[]")
