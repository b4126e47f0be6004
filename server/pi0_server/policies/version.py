"""A version is one loaded checkpoint under a policy's name."""

import math
from dataclasses import dataclass, field
from typing import Literal

from pi0_proto import policy_pb2 as pb
from pi0_server.monitoring.policies import CheckpointMetrics
from pi0_server.policies.policy import Policy

Role = Literal["current", "canary", "old"]

PASS_OVER_SECONDS = 10.0


@dataclass(eq=False)
class Version:
    name: str
    policy: Policy
    metrics: CheckpointMetrics
    role: Role = "current"
    share: float = 0.0  # of the robots, for a canary
    streams: int = 0  # that it serves
    robots: int = 0  # those of its streams that have joined
    wanted_until: float = -math.inf  # by a robot that may be about to come, or to come back
    expires_at: float = math.inf  # once it is old
    # By a robot's name: until when it is not offered this canary, which had no room for it.
    _passed_over: dict[str, float] = field(default_factory=dict)

    def __str__(self) -> str:
        return self.policy.fingerprint + (f" of {self.name!r}" if self.name else "")

    def keep_until(self, moment: float) -> None:
        self.wanted_until = max(self.wanted_until, moment)

    def pass_over(self, robot: str, now: float) -> None:
        """Or a robot in the share would stand idle, although its policy may have room for it."""
        recent = {name: until for name, until in self._passed_over.items() if until > now}
        self._passed_over = recent | {robot: now + PASS_OVER_SECONDS}

    def passes_over(self, robot: str, now: float) -> bool:
        return now < self._passed_over.get(robot, -math.inf)

    def entry(self) -> pb.CheckpointEntry:
        return pb.CheckpointEntry(
            policy_name=self.name,
            fingerprint=self.policy.fingerprint,
            role=self.role,
            share=self.share if self.role == "canary" else 0,
            robots=self.robots,
        )
