"""Whether a set of robots fits on one device. Pure logic, in seconds.

Each checkpoint has an engine of its own. The engines take turns, and a batch is for only one.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from pi0_model.engine.interface import Runner

HEADROOM = 0.9  # for the network and the host's own work


@dataclass(frozen=True)
class Needs:
    engine: Runner
    rate: float  # requests a second
    deadline: float
    cameras: int
    tokens: int
    robot_id: str = ""

    @property
    def seconds_alone(self) -> float:
        return self.engine.cost(1, self.cameras, self.tokens)

    @property
    def load(self) -> float:
        """The share of the device's time that it would take with no batching."""
        return self.rate * self.seconds_alone

    @property
    def can_be_on_time(self) -> bool:
        return self.seconds_alone <= min(self.deadline, 1 / self.rate)


ServingTimes = dict[Runner, list[float]]


def serving_times(robots: Iterable[Needs]) -> ServingTimes:
    """For each engine: at index n, the least time in which it answers n of its robots."""
    by_engine: defaultdict[Runner, list[Needs]] = defaultdict(list)
    for needs in robots:
        by_engine[needs.engine].append(needs)
    return {engine: _times_on(engine, its_robots) for engine, its_robots in by_engine.items()}


def fits(robots: Sequence[Needs]) -> bool:
    to_serve = serving_times(robots)
    each = {
        engine: min(times[count] / count for count in range(1, len(times)))
        for engine, times in to_serve.items()
    }
    if sum(needs.rate * each[needs.engine] for needs in robots) > HEADROOM:
        return False
    # One engine's batches fill up while it is behind. With several, a robot may just miss its
    # engine's turn, so that the engine needs a batch more.
    missed_turn = max(map(_cost_of_splitting, to_serve.values())) if len(to_serve) > 1 else 0
    # The worst case: all who are this urgent ask at once, just as a batch of the others starts.
    urgent: Counter[Runner] = Counter()
    ordered = sorted(robots, key=lambda needs: needs.deadline)
    for needs, following in zip(ordered, [*ordered[1:], None], strict=True):
        urgent[needs.engine] += 1
        if following and following.deadline == needs.deadline:
            continue
        running = max(
            times[min(len(times) - 1 - urgent[engine], engine.max_batch)]
            for engine, times in to_serve.items()
        )
        waiting = sum(to_serve[engine][count] for engine, count in urgent.items())
        if running + waiting + missed_turn > HEADROOM * needs.deadline:
            return False
    return True


def latest_start(requests: Iterable[tuple[float, Runner]], to_serve: ServingTimes) -> float:
    """When the device must be free, to answer each request by its moment."""
    counts: dict[Runner, int] = dict.fromkeys(to_serve, 0)
    start, seconds = float("inf"), 0.0
    for moment, engine in sorted(requests, key=lambda request: request[0]):
        times, count = to_serve[engine], counts[engine]
        seconds += times[count + 1] - times[count]
        counts[engine] += 1
        start = min(start, moment - seconds)
    return start


def _cost_of_splitting(times: list[float]) -> float:
    """The most that it adds if an engine's robots come in two groups."""
    return max(first + rest for first, rest in zip(times, reversed(times), strict=True)) - times[-1]


def _times_on(engine: Runner, robots: list[Needs]) -> list[float]:
    cameras, tokens = max(n.cameras for n in robots), max(n.tokens for n in robots)
    sizes = range(1, min(engine.max_batch, len(robots)) + 1)
    cost = {size: engine.cost(size, cameras, tokens) for size in sizes}
    times = [0.0]
    for count in range(1, len(robots) + 1):
        times.append(min(cost[s] + times[max(count - s, 0)] for s in sizes))
    return times
