"""What a robot's program chose when it made its Controller. docs/client.md explains each."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from numbers import Integral
from typing import Any

from pi0_client.wire.names import Joints
from pi0_client.wire.replies import Description

_PROMISED_SHARE = 0.9  # a server answers within this much of a declared deadline


@dataclass(frozen=True, kw_only=True)
class Options:
    hz: float
    policy: str = ""  # empty if it named none
    name: str = "robot"
    replan_after: int | None = None
    stop_and_wait: bool = False
    rtc: bool = True
    absent_cameras: frozenset[str] = frozenset()
    allow_other_hz: bool = False
    allow_checkpoint_change: bool = False
    allow_frozen_cameras: bool = False
    max_sensor_age: float = 0.5
    limits: tuple[Joints, Joints] | None = None
    max_step: Joints | None = None
    seed: int | None = None
    bgr: bool = False
    jpeg_quality: int | None = None
    compress: bool = True

    @classmethod
    def among(cls, arguments: Mapping[str, Any]) -> "Options":
        return cls(**{field.name: arguments[field.name] for field in fields(cls)})

    def __post_init__(self) -> None:
        if not 0 < self.hz < math.inf:
            raise ValueError(f"hz must be positive, not {self.hz}")
        if self.replan_after is not None and self.replan_after < 1:
            raise ValueError(f"replan_after must be at least 1, not {self.replan_after}")
        if not self.max_sensor_age > 0:
            raise ValueError(f"max_sensor_age must be positive, not {self.max_sensor_age}")
        if self.seed is not None and not (isinstance(self.seed, Integral) and self.seed >= 0):
            raise ValueError(f"seed must be an integer of 0 or more, not {self.seed!r}")

    def steps_between_requests(self, description: Description) -> int:
        horizon, steps = description.horizon, description.n_action_steps
        if self.stop_and_wait:
            return min(self.replan_after or steps, horizon)
        # The last quarter is kept for the time that the next chunk takes.
        return max(min(self.replan_after or min(steps, horizon // 2), horizon * 3 // 4), 1)

    def usual_deadline(self, description: Description, round_trip: float) -> float:
        """What the robot declares, in seconds. It takes a chunk only on its next tick."""
        buffered = (description.horizon - self.steps_between_requests(description)) / self.hz
        for_the_server = max(buffered - round_trip - 1 / self.hz, buffered / 4)
        return min(for_the_server / _PROMISED_SHARE, buffered)

    def problem_with(self, description: Description) -> str | None:
        """Why this checkpoint would move this robot at the wrong speed."""
        if description.horizon == 1 and not self.stop_and_wait:
            return (
                "the checkpoint's chunks have one action, so none can be asked for ahead, and the "
                "robot would hold on every other tick; pass stop_and_wait=True, and call wait() "
                "after a None"
            )
        return self.rate_problem(description)

    def rate_problem(self, description: Description) -> str | None:
        trained_hz = description.control_hz
        if not trained_hz or abs(self.hz / trained_hz - 1) <= 0.01 or self.allow_other_hz:
            return None
        return (
            f"the checkpoint was trained at {trained_hz:g} Hz, so at hz={self.hz:g} the robot "
            "would move at the wrong speed; pass allow_other_hz=True if you mean that"
        )
