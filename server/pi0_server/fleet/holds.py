"""The operators' standing orders. They also cover robots that join later, and outlast a restart."""

import asyncio
import json
import logging
import os
import secrets
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from pi0_model.errors import SetupError
from pi0_model.typed_json import convert, read_object

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Orders:
    """A reason is a hold, and None is none."""

    for_all: str | None
    by_name: dict[str, str | None]

    @property
    def hold_anyone(self) -> bool:
        return self.for_all is not None or any(r is not None for r in self.by_name.values())


class Holds:
    """The latest order that covers a robot decides. `file` exists while any robot is held."""

    def __init__(self, file: Path | None = None) -> None:
        self._file, self._orders = file, _Orders(None, {})
        self._saving = asyncio.Lock()
        if file and os.path.lexists(file):
            try:
                self._orders = convert(read_object(file), _Orders, str(file))
            except SetupError as error:
                raise SetupError(
                    f"{error}. It has an operator's hold; delete it to end that"
                ) from None
            log.warning(
                "an operator's hold from before this start still applies. End it with pi0-ctl "
                "resume, or delete %s and start again",
                file,
            )

    def set(self, name: str | None, reason: str | None) -> None:
        """With no name, for all robots."""
        if name is None:
            self._orders = _Orders(reason, {})
        else:
            self._orders = replace(self._orders, by_name=self._orders.by_name | {name: reason})

    def reason_for(self, name: str) -> str | None:
        return self._orders.by_name.get(name, self._orders.for_all)

    async def save(self) -> None:
        """A disk that is slow or fails does not keep an order from applying."""
        if self._file is None:
            return
        async with self._saving:
            try:
                await asyncio.to_thread(_write, self._file, self._orders)
            except OSError as error:
                log.error("a restart would forget this order, since it cannot be saved: %s", error)


def _write(file: Path, orders: _Orders) -> None:
    if not orders.hold_anyone:
        return file.unlink(missing_ok=True)
    file.parent.mkdir(parents=True, exist_ok=True)
    partial = file.with_suffix(f".{secrets.token_hex(4)}")  # replicas may share the folder
    with partial.open("w") as stream:
        json.dump(asdict(orders), stream)
        stream.flush()
        os.fsync(stream)  # the restart may be the whole machine's
    partial.replace(file)
