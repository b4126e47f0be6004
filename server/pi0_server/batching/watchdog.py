"""Noticing that the engine's thread is overdue, has hung, or has failed."""

import asyncio
import math
import time

BATCH_HANG_SECONDS = 60.0  # this far past twenty times its cost, a batch will never end
SLICE_HANG_SECONDS = 600.0  # a slice may be compiling


class Watchdog:
    """Call it from the event loop."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self.failure: asyncio.Future[None] = self._loop.create_future()  # of the device, for good
        self._overdue_at = math.inf
        self._hang: asyncio.TimerHandle | None = None

    @property
    def is_stuck(self) -> bool:
        """The running work is so far past its cost that robots had better look elsewhere."""
        return time.monotonic() > self._overdue_at

    def start(self, started: float, cost: float, hang_seconds: float) -> None:
        self._overdue_at = started + 1.5 * cost + 0.05
        hung = RuntimeError("the engine has hung")
        self._hang = self._loop.call_later(20 * cost + hang_seconds, self.fail, hung)

    def stop(self) -> None:
        if self._hang:
            self._hang.cancel()
        self._overdue_at, self._hang = math.inf, None

    def fail(self, error: Exception) -> None:
        if not self.failure.done():
            self.failure.set_exception(error)
