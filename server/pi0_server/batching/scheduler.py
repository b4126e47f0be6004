"""Which waiting requests run next. Pure logic: the time is passed in, in seconds.

A request within its robot's allowance is reserved. Any other runs in the slack: the device's time
that no reserved request needs, whether it is waiting or yet to come. The engines of all policies
share the queue and the device, but a batch holds the requests of only one.
"""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from pi0_model.engine.interface import Runner
from pi0_server.batching.admission import SLACK_SHARE, Admission

T = TypeVar("T")

PATIENCE = 1.0  # in the slack, no request's deadline counts as later than this
BUSY_SECONDS = 2.0  # with no slack for this long, those who wait for it are told so
_IDLE_SHARE = 0.85  # for SLACK_SHARE, within which a full server has no slack even while it is idle
_RECHECK_SECONDS = 0.05
_LOOKAHEAD = 3  # batches


@dataclass(frozen=True, eq=False)
class Job(Generic[T]):
    robot: Hashable
    payload: T
    engine: Runner
    cameras: int
    tokens: int
    arrived: float
    deadline: float = math.inf


class Scheduler(Generic[T]):
    """Earliest deadline first. A robot has at most one job waiting, which bounds the queue."""

    def __init__(self) -> None:
        self.admission = Admission()
        self._waiting: dict[Hashable, Job[T]] = {}
        self._waiting_since: dict[Hashable, float] = {}
        self._in_vain_since: dict[Hashable, float] = {}  # or since its engine last had slack

    def __len__(self) -> int:
        return len(self._waiting)

    def add(self, job: Job[T]) -> Job[T] | None:
        """Return the job that this one supersedes. It keeps that one's place in line."""
        self.admission.observe(job.robot, job.cameras, job.tokens)
        superseded = self._waiting.get(job.robot)
        self._waiting[job.robot] = job
        self._waiting_since.setdefault(job.robot, job.arrived)
        self._in_vain_since.setdefault(job.robot, job.arrived)
        return superseded

    def remove(self, robot: Hashable) -> Job[T] | None:
        self._waiting_since.pop(robot, None)
        self._in_vain_since.pop(robot, None)
        return self._waiting.pop(robot, None)

    def seconds_for(self, batch: Sequence[Job[T]]) -> float:
        cameras, tokens = max(job.cameras for job in batch), max(job.tokens for job in batch)
        return batch[0].engine.cost(len(batch), cameras, tokens)

    def peek(self, now: float) -> list[Job[T]]:
        """The next batch. It is empty if all that waits would make a robot late."""
        reserved: list[Job[T]] = []
        others: list[Job[T]] = []
        for job in self._waiting.values():
            (reserved if self._is_reserved(job, now) else others).append(job)
        if len(self._waiting) < 2 and not (others and self.admission.holds_time_back):
            return reserved or others
        due = {job: min(job.deadline, self._waiting_since[job.robot] + PATIENCE) for job in others}
        others.sort(key=due.__getitem__)
        if not reserved:
            return self._next_in_the_slack(others, now, due)
        batch = self._most_urgent(reserved, now)
        others = [job for job in others if job.engine is batch[0].engine]
        if others and len(batch) == len(reserved):  # the slack fills the rest of it
            sizes = self._sizes_that_fit_the_slack(batch, others, now)
            filled = [(batch + others)[:size] for size in reversed(sizes)]
            return min(filled, key=lambda jobs: self.seconds_for(jobs) / len(jobs), default=batch)
        return batch

    def take(self, now: float) -> list[Job[T]]:
        self.admission.expire(now)
        batch, uses_slack = self.peek(now), False
        for job in batch:
            if self._is_reserved(job, now):
                self.admission.spend(job.robot, self._waiting_since[job.robot])
            else:
                uses_slack = True
            self.remove(job.robot)
        if uses_slack:
            ends = now + self.seconds_for(batch)
            for job in self._waiting.values():
                if job.engine is batch[0].engine:
                    self._in_vain_since[job.robot] = ends
        return batch

    def turn_away(self, now: float) -> list[Job[T]]:
        """Remove the jobs that have waited in vain for slack. A robot with a rate never does."""
        if not self.admission.holds_time_back:
            return []
        jobs = [
            self._waiting[robot]
            for robot, since in self._in_vain_since.items()
            if now >= since + BUSY_SECONDS and not self.admission.has_declared(robot)
        ]
        for job in jobs:
            self.remove(job.robot)
        return jobs

    def slack_seconds(self, now: float) -> float:
        """How long work that is no batch may take, if it goes ahead of every waiting job."""
        self.admission.expire(now)
        reserved = (job for job in self._waiting.values() if self._is_reserved(job, now))
        waiting = {job.robot: self._may_be_delayed_until(job) for job in reserved}
        share = SLACK_SHARE if waiting else _IDLE_SHARE
        return self.admission.slack_ends(now, waiting=waiting, share=share) - now

    def next_chance(self, now: float) -> float:
        """When to look again, after `take` has left jobs waiting and the engine idle."""
        return min([now + _RECHECK_SECONDS, *map(self.admission.reserved_from, self._waiting)])

    def _is_reserved(self, job: Job[T], now: float) -> bool:
        return self.admission.reserved_from(job.robot) <= now

    def _promised_by(self, job: Job[T]) -> float:
        promise = self.admission.promised_by(job.robot, self._waiting_since[job.robot])
        return max(promise, job.deadline) if job.deadline < math.inf else promise

    def _may_be_delayed_until(self, reserved: Job[T]) -> float:
        allowed = min(reserved.deadline, self._promised_by(reserved)) - reserved.arrived
        return reserved.arrived + SLACK_SHARE * allowed

    def _next_in_the_slack(
        self, order: list[Job[T]], now: float, due: Mapping[Job[T], float]
    ) -> list[Job[T]]:
        """If the first job's engine is too slow for the slack, another's may not be."""
        for engine in dict.fromkeys(job.engine for job in order):
            jobs = [job for job in order if job.engine is engine]
            if sizes := self._sizes_that_fit_the_slack([], jobs, now):
                return self._best_batch(jobs, sizes, now, due)
        return []

    def _most_urgent(self, reserved: list[Job[T]], now: float) -> list[Job[T]]:
        """A robot may ask for less time than it declared, but not at another's expense."""
        promised = {job: self._promised_by(job) for job in reserved}
        asked = {job: min(job.deadline, promised[job]) for job in reserved}
        order = sorted(reserved, key=asked.__getitem__)
        with_margin = {  # for the requests that are yet to come
            job: by - (1 - SLACK_SHARE) * (by - job.arrived) for job, by in promised.items()
        }
        if self._outcome(order, order[0].engine.max_batch, now, with_margin)[0]:
            order.sort(key=promised.__getitem__)
        engine = order[0].engine
        most = min(sum(job.engine is engine for job in order), engine.max_batch)
        return self._best_batch(order, range(1, most + 1), now, promised, asked)

    def _sizes_that_fit_the_slack(
        self, reserved: list[Job[T]], others: list[Job[T]], now: float
    ) -> list[int]:
        """For a batch of all of `reserved`, and the first of `others`."""
        # A robot's own request is no reason to keep the engine free for it.
        ends_by = self.admission.slack_ends(now, but_for=others[0].robot)
        ends_by = min([ends_by, *map(self._may_be_delayed_until, reserved)])
        # A robot may also ask before its time, so it must never wait long behind a full batch.
        longest = min(ends_by - now, self.admission.shortest_deadline / 3)
        order = (reserved + others)[: others[0].engine.max_batch]
        return [
            size
            for size in range(len(reserved) + 1, len(order) + 1)
            if self.seconds_for(order[:size]) <= (longest if size > 1 else ends_by - now)
        ]

    def _best_batch(
        self, order: list[Job[T]], sizes: Sequence[int], now: float, *dues: Mapping[Job[T], float]
    ) -> list[Job[T]]:
        """Of the size that leaves the least lateness, and then clears the queue soonest."""
        engines = {job.engine for job in order}
        ahead = order[: _LOOKAHEAD * sum(engine.max_batch for engine in engines)]
        best = min(sizes, key=lambda size: (*self._outcome(ahead, size, now, *dues), -size))
        return _batches(order, best)[0]

    def _outcome(
        self, order: list[Job[T]], size: int, now: float, *dues: Mapping[Job[T], float]
    ) -> list[float]:
        """With a first batch of `size` and then full ones: each lateness, and the total time."""
        clock, lateness = now, [0.0] * len(dues)
        for batch in _batches(order, size):
            clock += self.seconds_for(batch)
            for index, due in enumerate(dues):
                lateness[index] += sum(max(clock - due[job], 0) for job in batch)
        return [round(seconds, 4) for seconds in (*lateness, clock - now)]


def _batches(order: list[Job[T]], first_size: int) -> list[list[Job[T]]]:
    """Each job that is first in line takes along the next ones for its engine."""
    batches: list[list[Job[T]]] = []
    filling: dict[Runner, list[Job[T]]] = {}
    for job in order:
        if (batch := filling.get(job.engine)) is None:
            batch = filling[job.engine] = []
            batches.append(batch)
        batch.append(job)
        if len(batch) == (first_size if batch is batches[0] else job.engine.max_batch):
            del filling[job.engine]
    return batches
