"""Which waiting requests run next. Pure logic: the time is passed in, in seconds."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

T = TypeVar("T")
Cost = Callable[[int, int, int], float]  # of a batch: its size, cameras and text tokens

# Under any load, one request with no deadline is given one this often.
PATIENCE = 1.0
_LOOKAHEAD = 3  # batches


@dataclass(frozen=True, eq=False)
class Job(Generic[T]):
    robot: Hashable
    payload: T
    cameras: int
    tokens: int
    arrived: float
    deadline: float = math.inf


class Scheduler(Generic[T]):
    """Earliest deadline first. A robot has at most one job waiting, which bounds the queue."""

    def __init__(self, cost: Cost, max_batch: int) -> None:
        self._cost = cost
        self._max_batch = max_batch
        self._waiting: dict[Hashable, Job[T]] = {}  # oldest first
        self._waiting_since: dict[Hashable, float] = {}
        self._unhurried_served_at = -math.inf

    def __len__(self) -> int:
        return len(self._waiting)

    def add(self, job: Job[T]) -> Job[T] | None:
        """Return the job that this one supersedes. It keeps that one's place in line."""
        superseded = self._waiting.get(job.robot)
        self._waiting[job.robot] = job
        self._waiting_since.setdefault(job.robot, job.arrived)
        return superseded

    def remove(self, robot: Hashable) -> Job[T] | None:
        self._waiting_since.pop(robot, None)
        return self._waiting.pop(robot, None)

    def seconds_for(self, batch: Sequence[Job[T]]) -> float:
        cameras, tokens = max(job.cameras for job in batch), max(job.tokens for job in batch)
        return self._cost(len(batch), cameras, tokens)

    def peek(self, now: float, longest_unhurried: float = math.inf) -> list[Job[T]]:
        """The batch that leaves the least lateness, and then clears the queue soonest.

        Jobs with no deadline never stretch a batch past `longest_unhurried` seconds.
        """
        if len(self._waiting) < 2:
            return list(self._waiting.values())
        due = {job: job.deadline for job in self._waiting.values()}
        if oldest := next((job for job in due if job.deadline == math.inf), None):
            due[oldest] = (
                max(self._waiting_since[oldest.robot], self._unhurried_served_at) + PATIENCE
            )
        order = sorted(due, key=due.__getitem__)[: _LOOKAHEAD * self._max_batch]

        def outcome(size: int) -> tuple[float, float, int]:
            rest = range(size, len(order), self._max_batch)
            clock, lateness = now, 0.0
            for batch in (order[:size], *(order[i : i + self._max_batch] for i in rest)):
                clock += self.seconds_for(batch)
                lateness += sum(max(clock - due[job], 0) for job in batch)
            return round(lateness, 4), round(clock - now, 4), -size

        sizes = [
            size
            for size in range(1, min(len(order), self._max_batch) + 1)
            if size == 1
            or due[order[size - 1]] < math.inf
            or self.seconds_for(order[:size]) <= longest_unhurried
        ]
        return order[: min(sizes, key=outcome)]

    def take(self, now: float, longest_unhurried: float = math.inf) -> list[Job[T]]:
        batch = self.peek(now, longest_unhurried)
        for job in batch:
            self.remove(job.robot)
            if job.deadline == math.inf:
                self._unhurried_served_at = now
        return batch
