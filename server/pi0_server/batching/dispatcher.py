"""Between the event loop and the engine's thread: one batch at a time, back to back."""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Hashable
from concurrent.futures import Executor
from typing import NamedTuple

from pi0_model.engine.interface import Result, Runner, StageTimes
from pi0_model.errors import InferenceError
from pi0_model.transforms import ModelInput
from pi0_model.transforms.normalization import Floats
from pi0_server.batching.admission import Admission
from pi0_server.batching.scheduler import Job, Scheduler

log = logging.getLogger(__name__)

HANG_SECONDS = 60.0  # this far past twenty times its cost, a batch will never end
_STAGING_LEAD = 0.004  # how long before a batch should end the next one's pixels are laid out


class Outcome(NamedTuple):
    actions: Floats  # normalised
    times: StageTimes
    queue_ms: float
    batch_size: int


# Called once, on the event loop. None means that the request was superseded.
Answer = Callable[[Outcome | InferenceError | None], None]
_Job = Job[tuple[ModelInput, Answer]]


class Dispatcher:
    def __init__(
        self, engine: Runner, engine_thread: Executor, on_busy: Callable[[float], None]
    ) -> None:
        self._on_busy = on_busy  # given the device's seconds for each batch
        self._engine = engine
        self._engine_thread = engine_thread
        self._loop = asyncio.get_running_loop()
        self._scheduler: Scheduler[tuple[ModelInput, Answer]] = Scheduler(
            engine.cost, engine.max_batch
        )
        self.admission = Admission(engine.cost, engine.max_batch)
        self.failure: asyncio.Future[None] = self._loop.create_future()  # of the device, for good
        self._timers: list[asyncio.TimerHandle] = []  # not empty while a batch runs
        self._overdue_at = math.inf

    @property
    def is_stuck(self) -> bool:
        """The running batch is so far past its cost that robots had better look elsewhere."""
        return time.monotonic() > self._overdue_at

    def submit(self, robot: Hashable, item: ModelInput, deadline: float, answer: Answer) -> None:
        shape = len(item.images), len(item.tokens)
        self.admission.observe(robot, *shape)
        job = Job(robot, (item, answer), *shape, time.monotonic(), deadline)
        if superseded := self._scheduler.add(job):
            superseded.payload[1](None)
        if not self._timers:
            self._start_next()

    def leave(self, robot: Hashable) -> None:
        self._scheduler.remove(robot)
        self.admission.leave(robot)

    def _start_next(self) -> None:
        if self.failure.done():
            return
        now = time.monotonic()
        if batch := self._scheduler.take(now, self._patient_limit()):
            cost = self._scheduler.seconds_for(batch)
            self._overdue_at = now + 1.5 * cost + 0.05
            hung = RuntimeError("the engine has hung")
            self._timers = [self._loop.call_later(20 * cost + HANG_SECONDS, self._fail, hung)]
            if cost > _STAGING_LEAD:
                self._timers.append(self._loop.call_later(cost - _STAGING_LEAD, self._stage_next))
            self._engine_thread.submit(self._run, batch, now)

    def _stage_next(self) -> None:
        """Only a guess, so a more urgent request or a newer observation can still get ahead."""
        if batch := self._scheduler.peek(time.monotonic() + _STAGING_LEAD, self._patient_limit()):
            self._engine.prefetch([job.payload[0] for job in batch])

    def _patient_limit(self) -> float:
        return self.admission.shortest_deadline / 3

    def _run(self, batch: list[_Job], started: float) -> None:
        """On the engine's thread."""
        result = None
        try:
            result = self._engine.run([job.payload[0] for job in batch])
        except Exception:
            log.exception("the engine failed on a batch of %d", len(batch))
            try:
                self._engine.check_device()
            except Exception as error:
                self._loop.call_soon_threadsafe(self._fail, error)
        self._loop.call_soon_threadsafe(self._finish, batch, started, result)

    def _finish(self, batch: list[_Job], started: float, result: Result | None) -> None:
        while self._timers:
            self._timers.pop().cancel()
        self._overdue_at = math.inf
        self._start_next()  # first, so that the device does not wait for these replies
        if result is not None:
            self._on_busy(sum(result.times) / 1e3)
        for row, job in enumerate(batch):
            _, answer = job.payload
            if result is None:
                answer(InferenceError("the engine failed; see the server's log"))
            else:
                queue_ms = 1e3 * (started - job.arrived)
                answer(Outcome(result.actions[row], result.times, queue_ms, len(batch)))

    def _fail(self, error: Exception) -> None:
        if not self.failure.done():
            self.failure.set_exception(error)
