"""Whether one more robot can be kept on time, with all who are here. Pure logic, in seconds."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Hashable
from dataclasses import dataclass

from pi0_server.batching.scheduler import Cost

_HEADROOM = 0.9  # for the network, the host's own work, and requests from outside the fleet


@dataclass
class Needs:
    rate: float  # requests a second
    deadline: float
    cameras: int
    tokens: int
    robot_id: str = ""


class Admission:
    def __init__(self, cost: Cost, max_batch: int) -> None:
        self._cost = cost
        self._max_batch = max_batch
        self._robots: dict[Hashable, Needs] = {}
        self.shortest_deadline = math.inf

    def admit(self, robot: Hashable, needs: Needs) -> bool:
        """A first robot is always admitted: there is nobody for it to make late."""
        others = {n.robot_id or stream: n for stream, n in self._robots.items()}
        others.pop(needs.robot_id, None)
        if others and not self._fits([*others.values(), needs]):
            return False
        self._robots[robot] = needs
        self.shortest_deadline = min(self.shortest_deadline, needs.deadline)
        return True

    def observe(self, robot: Hashable, cameras: int, tokens: int) -> None:
        if needs := self._robots.get(robot):
            needs.cameras, needs.tokens = cameras, tokens

    def leave(self, robot: Hashable) -> None:
        if self._robots.pop(robot, None):
            self.shortest_deadline = min(
                (n.deadline for n in self._robots.values()), default=math.inf
            )

    def occupancy(self, usual: Needs, most: int) -> tuple[int, int]:
        """The robots here, and how many more like the busiest (or `usual`) fit. From any thread."""
        robots = list(self._robots.values())
        another = max(robots, key=lambda needs: needs.rate, default=usual)

        def is_too_many(more: int) -> bool:
            return not self._fits(robots + [another] * more)

        limit = next((2**i for i in range(most.bit_length()) if is_too_many(2**i)), most + 1)
        return len(robots), max(bisect_left(range(1, limit), True, key=is_too_many), not robots)

    def _fits(self, robots: list[Needs]) -> bool:
        cameras, tokens = max(n.cameras for n in robots), max(n.tokens for n in robots)
        sizes = range(1, min(self._max_batch, len(robots)) + 1)
        cost = {size: self._cost(size, cameras, tokens) for size in sizes}
        # to_serve[n]: the least time in which n requests can be answered.
        to_serve = [0.0]
        for count in range(1, len(robots) + 1):
            to_serve.append(min(cost[s] + to_serve[max(count - s, 0)] for s in sizes))

        if sum(n.rate for n in robots) * min(cost[s] / s for s in sizes) > _HEADROOM:
            return False
        # The worst case: all who are this urgent ask at once, just as a batch of the others starts.
        deadlines = sorted(n.deadline for n in robots)
        for deadline in set(deadlines):
            urgent = bisect_right(deadlines, deadline)
            others = min(len(robots) - urgent, self._max_batch)
            if to_serve[urgent] + to_serve[others] > _HEADROOM * deadline:
                return False
        return True
