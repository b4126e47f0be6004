"""Lets a robot tell a busy server from a frozen one long before its deadline."""

import asyncio
from collections.abc import Callable

_SECONDS = 0.04


class Heartbeat:
    def __init__(self) -> None:
        self._timer: asyncio.TimerHandle | None = None

    def start(self, beat: Callable[[], None]) -> None:
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_SECONDS, self._repeat, beat)

    def stop(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _repeat(self, beat: Callable[[], None]) -> None:
        self._timer = None
        beat()
        self.start(beat)
