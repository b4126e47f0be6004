"""Feeding the engine's thread with the requests that wait, oldest first."""

import asyncio
import logging
import time
from collections.abc import Hashable
from concurrent.futures import Executor
from dataclasses import dataclass, field
from typing import NamedTuple

from pi0_model.engine.interface import Runner, StageTimes
from pi0_model.errors import InferenceError
from pi0_model.normalization import Floats
from pi0_model.transforms import ModelInput

log = logging.getLogger(__name__)


class Outcome(NamedTuple):
    actions: Floats  # normalised
    times: StageTimes
    queue_ms: float
    batch_size: int


@dataclass
class _Job:
    item: ModelInput
    outcome: asyncio.Future[Outcome | None]
    queued_at: float = field(default_factory=time.monotonic)


class Dispatcher:
    """Lives on the event loop. A robot has at most one request waiting."""

    def __init__(self, engine: Runner, engine_thread: Executor) -> None:
        self._engine = engine
        self._engine_thread = engine_thread
        self._waiting: dict[Hashable, _Job] = {}
        self._arrived = asyncio.Event()

    def submit(self, robot: Hashable, item: ModelInput) -> asyncio.Future[Outcome | None]:
        """The outcome is None if the robot sends another request before this one starts."""
        if older := self._waiting.get(robot):
            older.outcome.set_result(None)
        job = self._waiting[robot] = _Job(item, asyncio.get_running_loop().create_future())
        self._arrived.set()
        return job.outcome

    def withdraw(self, robot: Hashable) -> None:
        self._waiting.pop(robot, None)

    async def run(self) -> None:
        """Ends only by raising, when the device has failed for good."""
        while await self._arrived.wait():
            while self._waiting:
                size = max(n for n in self._engine.batch_sizes if n <= len(self._waiting))
                await self._run_batch([self._waiting.pop(r) for r in list(self._waiting)[:size]])
            self._arrived.clear()

    async def _run_batch(self, jobs: list[_Job]) -> None:
        loop, started = asyncio.get_running_loop(), time.monotonic()
        try:
            result = await loop.run_in_executor(
                self._engine_thread, self._engine.run, [job.item for job in jobs]
            )
        except Exception:
            log.exception("the engine failed on a batch of %d", len(jobs))
            for job in jobs:
                job.outcome.set_exception(InferenceError("the engine failed; see the server's log"))
            await loop.run_in_executor(self._engine_thread, self._engine.check_device)
            return
        for job, actions in zip(jobs, result.actions, strict=True):
            queue_ms = 1e3 * (started - job.queued_at)
            job.outcome.set_result(Outcome(actions, result.times, queue_ms, len(jobs)))
