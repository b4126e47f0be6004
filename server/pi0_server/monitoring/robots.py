"""Metrics about single robots. Only the worst few have series, however many names there are."""

import heapq
from collections.abc import Callable, Iterator

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from pi0_proto import policy_pb2 as pb

_WORST = 10
# The name's end, the help text, the field of RobotEntry, and the factor to the metric's unit.
_RANKINGS = (
    ("starved_share", "The share of the last minute's ticks.", "starved_share", 1),
    ("round_trip_seconds", "From the last request to its chunk.", "round_trip_ms", 1e-3),
    ("silence_seconds", "Since the robot was last heard.", "last_heard_seconds", 1),
)


class RobotMetrics(Collector):
    def __init__(self, list_robots: Callable[[], list[pb.RobotEntry]]) -> None:
        self._list_robots = list_robots

    def collect(self) -> Iterator[GaugeMetricFamily]:
        robots = self._list_robots()
        states = [robot.state for robot in robots]
        yield GaugeMetricFamily(
            "pi0_robots_cut_off", "Silent or lost robots.", states.count(pb.ROBOT_STATE_CUT_OFF)
        )
        yield GaugeMetricFamily(
            "pi0_robots_held", "Robots that an operator holds.", states.count(pb.ROBOT_STATE_HELD)
        )
        controllers = [robot for robot in robots if robot.can_confirm]
        for suffix, text, field, factor in _RANKINGS:
            family = GaugeMetricFamily(f"pi0_worst_robot_{suffix}", text, labels=["robot"])
            values = sorted((getattr(robot, field), robot.name) for robot in controllers)
            by_name = {name: value for value, name in values}  # the worse of two with one name
            for name in heapq.nlargest(_WORST, by_name, key=by_name.__getitem__):
                family.add_metric([name], factor * by_name[name])
            yield family
