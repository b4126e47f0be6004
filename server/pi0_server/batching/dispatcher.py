"""Between the event loop and the engine's thread: one batch or slice at a time, back to back."""

import asyncio
import concurrent.futures
import contextlib
import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable
from typing import NamedTuple

from pi0_model.engine.interface import Result, Runner, StageTimes
from pi0_model.errors import InferenceError
from pi0_model.transforms import ModelInput
from pi0_model.transforms.normalization import Floats
from pi0_server.batching import watchdog
from pi0_server.batching.capacity import Needs
from pi0_server.batching.scheduler import Job, Scheduler
from pi0_server.batching.slices import Slice

log = logging.getLogger(__name__)

_PAINTING_LEAD = 0.004  # how long before a batch should end the next one's pixels are laid out
_NEXT_SLICE_SECONDS = 0.002  # how long a loader gets to offer its next slice
_NEVER_IDLE_SECONDS = 0.5  # with requests waiting for this long, slices stop hoping for idle time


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
        self, engine_thread: concurrent.futures.Executor, on_busy: Callable[[float], None]
    ) -> None:
        self._on_busy = on_busy  # given the device's seconds for each batch
        self._engine_thread = engine_thread
        self._loop = asyncio.get_running_loop()
        self.watchdog = watchdog.Watchdog()
        self._painting: asyncio.TimerHandle | None = None
        self._next_try: asyncio.TimerHandle | None = None

        # Slices wait for idle time, since a later chunk is a worse one even if it is on time. If
        # there is none, they may go ahead of waiting requests for as long as the last batch took.
        self._busy_since, self._slices_first_until = math.inf, -math.inf
        self._slice_offered = threading.Event()

        self._queue_lock = threading.Lock()  # for the rest
        self._scheduler: Scheduler[_Request] = Scheduler()
        self._admission = self._scheduler.admission
        self._slices: deque[Slice] = deque()
        self._engine_is_awake = self._is_closed = False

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

    def submit(
        self, robot: Hashable, engine: Runner, item: ModelInput, deadline: float
    ) -> asyncio.Future[Outcome]:
        """The future may raise Superseded, Busy or InferenceError."""
        request = _Request(item, self._loop.create_future())
        shape = len(item.images), len(item.tokens)
        job = Job(robot, request, engine, *shape, time.monotonic(), deadline)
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

    def run_in_slack(self, work: Callable[[], None], seconds: float, timeout: float) -> bool:
        """From any other thread. Run `work` once the engine's thread has `seconds` to spare.

        Return False, with nothing run, if the robots have left no such gap within `timeout`.
        """
        waiting = Slice(work, seconds)
        with self._queue_lock:
            if self._is_closed:
                raise RuntimeError("the server is stopping")
            self._slices.append(waiting)
            self._slice_offered.set()
        self._wake_engine()
        with contextlib.suppress(concurrent.futures.TimeoutError):
            waiting.outcome.exception(timeout)
        with self._queue_lock:
            if waiting in self._slices:
                self._slices.remove(waiting)
                return False
        waiting.outcome.result()
        return True

    def close(self) -> None:
        """Let go of the threads that wait for a slice."""
        with self._queue_lock:
            self._is_closed = True
            while self._slices:
                self._slices.pop().outcome.cancel()

    def _wake_engine(self) -> None:
        with self._queue_lock:
            was_awake, self._engine_is_awake = self._engine_is_awake, True
        if not (was_awake or self._is_closed):
            self._engine_thread.submit(self._work)

    def _wake_engine_at(self, moment: float) -> None:
        if self._next_try:
            self._next_try.cancel()
        self._next_try = self._loop.call_later(moment - time.monotonic(), self._wake_engine)

    def _work(self) -> None:
        """On the engine's thread, until nothing in the queue may run."""
        try:
            while work := self._take_work():
                if isinstance(work, Slice):
                    self._run_slice(work)
                else:
                    self._run_batch(work)
        except Exception as error:  # it still counts as awake, so nothing runs again
            self._loop.call_soon_threadsafe(self.watchdog.fail, error)

    def _take_work(self) -> _Batch | Slice:
        on_loop, scheduler = self._loop.call_soon_threadsafe, self._scheduler
        with self._queue_lock:
            now = time.monotonic()
            self._busy_since = min(self._busy_since, now) if len(scheduler) else math.inf
            slices, work = self._slices, _Batch()
            slice_may_run = slices and slices[0].fits(scheduler.slack_seconds(now))
            if not (slice_may_run and now < self._slices_first_until):
                work = scheduler.take(now)
            if turned_away := scheduler.turn_away(now):
                on_loop(_refuse, turned_away, Busy)
            if slice_may_run and not work:
                self._slice_offered.clear()
                return slices.popleft()
            if not work and (len(scheduler) or slices):
                on_loop(self._wake_engine_at, scheduler.next_chance(now))
            self._engine_is_awake = bool(work)
        return work

    def _run_slice(self, work: Slice) -> None:
        on_loop = self._loop.call_soon_threadsafe
        on_loop(self.watchdog.start, time.monotonic(), work.seconds, watchdog.SLICE_HANG_SECONDS)
        work.run()
        on_loop(self.watchdog.stop)
        if time.monotonic() < self._slices_first_until:
            self._slice_offered.wait(_NEXT_SLICE_SECONDS)

    def _run_batch(self, batch: _Batch) -> None:
        """Raises if the device no longer works."""
        on_loop, engine = self._loop.call_soon_threadsafe, batch[0].engine
        started, result = time.monotonic(), None
        on_loop(self._on_batch_started, started, self._scheduler.seconds_for(batch))
        try:
            result = engine.run([job.payload.item for job in batch])
        except Exception:
            log.exception("the engine failed on a batch of %d", len(batch))
        on_loop(self._deliver, batch, started, result)
        ended = time.monotonic()
        if ended - self._busy_since > _NEVER_IDLE_SECONDS:
            self._slices_first_until = ended + max(ended - started, _NEXT_SLICE_SECONDS)
        if result is None:
            engine.check_device()

    def _on_batch_started(self, started: float, cost: float) -> None:
        self.watchdog.start(started, cost, watchdog.BATCH_HANG_SECONDS)
        if cost > _PAINTING_LEAD:
            self._painting = self._loop.call_later(cost - _PAINTING_LEAD, self._paint_next_batch)

    def _paint_next_batch(self) -> None:
        """Only a guess, so a more urgent request or a newer observation can still get ahead."""
        with self._queue_lock:
            then = time.monotonic() + _PAINTING_LEAD
            batch = self._scheduler.peek(then)
        if batch:
            items = [job.payload.item for job in batch]
            self._loop.run_in_executor(None, batch[0].engine.prefetch, items)

    def _deliver(self, batch: _Batch, started: float, result: Result | None) -> None:
        self.watchdog.stop()
        if self._painting:
            self._painting.cancel()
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


def _refuse(jobs: _Batch, reason: type[Exception]) -> None:
    for job in jobs:
        if not job.payload.outcome.cancelled():
            job.payload.outcome.set_exception(reason())
