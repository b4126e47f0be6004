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

    def target(self, now: float) -> Any:
        """The action that the robot is moving to, or the last, where it has stopped."""
        return self.actions[min(max(int((now - self.at) * self.hz), 0), len(self.actions) - 1)]

    def is_overdue(self, now: float) -> bool:
        """Whether the next trajectory is so late that it would start behind the robot."""
        return (now - self.at) * self.hz > 1 + _LATE_TICKS
