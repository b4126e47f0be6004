"""How far the robot has followed the last trajectory. It needs no ROS."""

from dataclasses import dataclass
from typing import Any

_LATE_TICKS = 2  # a timer's jitter stays within this


@dataclass(frozen=True)
class Published:
    """Times are seconds on ROS's clock, by which a joint controller follows the points."""

    joints: list[str]
    actions: list[Any]  # the first is reached one tick after `at`
    at: float
    hz: float
    skipped: int = 0  # how many it left out at its start, since the robot was already past them

    def target(self, now: float) -> Any:
        """The action that the robot is moving to, or the last, where it has stopped."""
        return self.actions[self._target_index(now)]

    def to_skip(self, now: float) -> int:
        """How many of the next tick's actions the robot has passed, if that tick is late."""
        return max(self.skipped + self._target_index(now) - 1, 0)

    def is_overdue(self, now: float) -> bool:
        """Whether the next trajectory is so late that its actions are far behind the robot."""
        return self.skipped + (now - self.at) * self.hz > 1 + _LATE_TICKS

    def _target_index(self, now: float) -> int:
        return min(max(int((now - self.at) * self.hz), 0), len(self.actions) - 1)
