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
from pi0_server.batching.admission import Needs
from pi0_server.batching.scheduler import Job, Scheduler

log = logging.getLogger(__name__)

HANG_SECONDS = 60.0  # this far past twenty times its cost, a batch will never end
_PAINTING_LEAD = 0.004  # how long before a batch should end the next one's pixels are laid out


class Superseded(Exception):
    """A newer request from the same robot took this one's place in the queue."""


class Busy(Exception):
    """The robots with reservations left no time for this request."""


class NoLongerFits(Exception):
    """The robot's reservation has expired, and others have taken its place."""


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
        self.failure: asyncio.Future[None] = self._loop.create_future()  # of the device, for good
        self._timers: list[asyncio.TimerHandle] = []
        self._overdue_at = math.inf
        self._next_try: asyncio.TimerHandle | None = None

        self._queue_lock = threading.Lock()  # for the next three
        self._scheduler: Scheduler[_Request] = Scheduler(engine.cost, engine.max_batch)
        self._admission = self._scheduler.admission
        self._engine_is_awake = False

    @property
    def is_stuck(self) -> bool:
        """The running batch is so far past its cost that robots had better look elsewhere."""
        return time.monotonic() > self._overdue_at

    @property
    def holds_time_back(self) -> bool:
        """Whether there are robots that other work must give way to."""
        return self._admission.holds_time_back

    def admit(self, robot: Hashable, needs: Needs) -> bool:
        with self._queue_lock:
            return self._admission.admit(robot, needs, time.monotonic())

    def claim(self, robot: Hashable, now: float) -> None:
        """For each request, before any work is spent on it. Raises NoLongerFits."""
        with self._queue_lock:
            if not self._admission.claim(robot, now):
                raise NoLongerFits

    def reserved_from(self, robot: Hashable) -> float:
        """From when the robot's next request is within its allowance."""
        return self._admission.reserved_from(robot)

    def occupancy(self, usual: Needs, most: int) -> tuple[int, int]:
        """From any thread."""
        return self._admission.occupancy(usual, most, time.monotonic())

    def submit(self, robot: Hashable, item: ModelInput, deadline: float) -> asyncio.Future[Outcome]:
        """The future may raise Superseded, Busy or InferenceError."""
        request = _Request(item, self._loop.create_future())
        job = Job(robot, request, len(item.images), len(item.tokens), time.monotonic(), deadline)
        with self._queue_lock:
            older = self._scheduler.add(job)
        self._wake_engine()
        if older:
            _refuse([older], Superseded)
        return request.outcome

    def leave(self, robot: Hashable) -> None:
        with self._queue_lock:
            self._scheduler.remove(robot)
            self._admission.leave(robot)

    def _wake_engine(self) -> None:
        with self._queue_lock:
            was_awake, self._engine_is_awake = self._engine_is_awake, True
        if not was_awake:
            self._engine_thread.submit(self._run_batches)

    def _wake_engine_at(self, moment: float) -> None:
        if self._next_try:
            self._next_try.cancel()
        self._next_try = self._loop.call_later(moment - time.monotonic(), self._wake_engine)

    def _run_batches(self) -> None:
        """On the engine's thread, until nothing in the queue may run."""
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
        on_loop, scheduler = self._loop.call_soon_threadsafe, self._scheduler
        with self._queue_lock:
            now = time.monotonic()
            batch = scheduler.take(now)
            if turned_away := scheduler.turn_away(now):
                on_loop(_refuse, turned_away, Busy)
            if not batch and len(scheduler):
                on_loop(self._wake_engine_at, scheduler.next_chance(now))
            self._engine_is_awake = bool(batch)
        return batch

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
            batch = self._scheduler.peek(then)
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


def _refuse(jobs: _Batch, reason: type[Exception]) -> None:
    for job in jobs:
        if not job.payload.outcome.cancelled():
            job.payload.outcome.set_exception(reason())
