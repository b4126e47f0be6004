"""Between the event loop and the engine's thread: one batch at a time, back to back."""

import asyncio
import logging
import math
import threading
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
_PAINTING_LEAD = 0.004  # how long before a batch should end the next one's pixels are laid out


class Superseded(Exception):
    """A newer request from the same robot took this one's place in the queue."""


class Outcome(NamedTuple):
    actions: Floats  # normalised
    times: StageTimes
    queue_ms: float
    batch_size: int


class _Request(NamedTuple):
    item: ModelInput
    outcome: asyncio.Future[Outcome]


_Batch = list[Job[_Request]]


class Dispatcher:
    """Call it from the event loop. The engine's thread takes each batch from the queue itself."""

    def __init__(
        self, engine: Runner, engine_thread: Executor, on_busy: Callable[[float], None]
    ) -> None:
        self._on_busy = on_busy  # given the device's seconds for each batch
        self._engine = engine
        self._engine_thread = engine_thread
        self._loop = asyncio.get_running_loop()
        self.admission = Admission(engine.cost, engine.max_batch)
        self.failure: asyncio.Future[None] = self._loop.create_future()  # of the device, for good
        self._timers: list[asyncio.TimerHandle] = []
        self._overdue_at = math.inf

        self._queue_lock = threading.Lock()  # for the next two
        self._scheduler: Scheduler[_Request] = Scheduler(engine.cost, engine.max_batch)
        self._engine_is_awake = False

    @property
    def is_stuck(self) -> bool:
        """The running batch is so far past its cost that robots had better look elsewhere."""
        return time.monotonic() > self._overdue_at

    def submit(self, robot: Hashable, item: ModelInput, deadline: float) -> asyncio.Future[Outcome]:
        """The future may raise Superseded or InferenceError."""
        shape, request = (
            (len(item.images), len(item.tokens)),
            _Request(item, self._loop.create_future()),
        )
        self.admission.observe(robot, *shape)
        with self._queue_lock:
            older = self._scheduler.add(Job(robot, request, *shape, time.monotonic(), deadline))
            was_awake, self._engine_is_awake = self._engine_is_awake, True
        if not was_awake:
            self._engine_thread.submit(self._run_batches)
        if older and not older.payload.outcome.cancelled():
            older.payload.outcome.set_exception(Superseded())
        return request.outcome

    def leave(self, robot: Hashable) -> None:
        with self._queue_lock:
            self._scheduler.remove(robot)
        self.admission.leave(robot)

    def _run_batches(self) -> None:
        """On the engine's thread, until the queue is empty."""
        on_loop = self._loop.call_soon_threadsafe
        while batch := self._take_batch():
            started, result = time.monotonic(), None
            on_loop(self._watch, started, self._scheduler.seconds_for(batch))
            try:
                result = self._engine.run([job.payload.item for job in batch])
            except Exception:
                log.exception("the engine failed on a batch of %d", len(batch))
            on_loop(self._deliver, batch, started, result)
            if result is None:
                try:
                    self._engine.check_device()
                except Exception as error:
                    on_loop(self._fail, error)
                    return  # still counted as awake, so nothing runs again

    def _take_batch(self) -> _Batch:
        with self._queue_lock:
            batch = self._scheduler.take(time.monotonic(), self._longest_unhurried_batch())
            self._engine_is_awake = bool(batch)
        return batch

    def _longest_unhurried_batch(self) -> float:
        return self.admission.shortest_deadline / 3

    def _watch(self, started: float, cost: float) -> None:
        self._overdue_at = started + 1.5 * cost + 0.05
        later, hung = self._loop.call_later, RuntimeError("the engine has hung")
        self._timers = [later(20 * cost + HANG_SECONDS, self._fail, hung)]
        if cost > _PAINTING_LEAD:
            self._timers.append(later(cost - _PAINTING_LEAD, self._paint_next_batch))

    def _paint_next_batch(self) -> None:
        """Only a guess, so a more urgent request or a newer observation can still get ahead."""
        with self._queue_lock:
            then = time.monotonic() + _PAINTING_LEAD
            batch = self._scheduler.peek(then, self._longest_unhurried_batch())
        if batch:
            items = [job.payload.item for job in batch]
            self._loop.run_in_executor(None, self._engine.prefetch, items)

    def _deliver(self, batch: _Batch, started: float, result: Result | None) -> None:
        while self._timers:
            self._timers.pop().cancel()
        self._overdue_at = math.inf
        if result is not None:
            self._on_busy(sum(result.times) / 1e3)
        for row, job in enumerate(batch):
            outcome, queue_ms = job.payload.outcome, 1e3 * (started - job.arrived)
            if outcome.cancelled():  # its robot has left
                continue
            if result is None:
                outcome.set_exception(InferenceError("the engine failed; see the server's log"))
            else:
                outcome.set_result(Outcome(result.actions[row], result.times, queue_ms, len(batch)))

    def _fail(self, error: Exception) -> None:
        if not self.failure.done():
            self.failure.set_exception(error)
