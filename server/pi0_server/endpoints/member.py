"""What one stream holds in the server: a version of a policy, a reservation, a roster entry."""

import logging
import math
import time

from grpc import StatusCode

from pi0_client.wire.names import read_robot_name
from pi0_model.errors import ObservationError
from pi0_proto import policy_pb2 as pb
from pi0_server.batching.capacity import Needs
from pi0_server.catalog import catalog
from pi0_server.catalog.catalog import Catalog, NotLoaded, UnknownPolicy
from pi0_server.endpoints.limits import EndStream
from pi0_server.fleet.roster import Presence, Roster
from pi0_server.monitoring.metrics import Metrics
from pi0_server.monitoring.policies import CheckpointMetrics
from pi0_server.policies.pipeline import Pipeline, Robot
from pi0_server.policies.settings import normalize_name
from pi0_server.policies.version import Version

_LONGEST_ID = 64
_RETURN_SECONDS = 60.0  # an old version waits this long for a robot that was cut off from it


def choose_version(policies: Catalog, choice: pb.Choice, metrics: Metrics) -> Version:
    """Raises EndStream."""
    try:
        return policies.choose(choice, time.monotonic())
    except NotLoaded as error:
        raise EndStream(StatusCode.UNAVAILABLE, str(error)) from None
    except UnknownPolicy as error:
        metrics.refusals["policy"].inc()
        raise EndStream(StatusCode.NOT_FOUND, str(error)) from None


class Member:
    def __init__(
        self, pipeline: Pipeline, policies: Catalog, roster: Roster, robot: Robot,
        presence: Presence,
    ) -> None:  # fmt: skip
        self._pipeline, self._catalog, self._roster = pipeline, policies, roster
        self._robot, self._presence = robot, presence
        self.version: Version | None = None  # its first join or observation decides
        self._canary_name: str | None = None  # None for a client that predates pb.Choice
        self._knows_it_is_outdated = self.has_left = False
        self.eviction: EndStream | None = None  # how the stream ends, once it has had its answers

    @property
    def has_joined(self) -> bool:
        return self._robot in self._pipeline.joined

    @property
    def metrics(self) -> CheckpointMetrics | None:
        return self.version.metrics if self.version else None

    def take(self, version: Version) -> None:
        self.version = version
        version.streams += 1
        self._presence.policy_name = version.name
        self._presence.fingerprint = version.policy.fingerprint

    def version_for(self, request: pb.InferRequest) -> Version:
        """The first request decides. Raises EndStream, or ObservationError for a later one."""
        choice = request.choice
        version = self.version or choose_version(self._catalog, choice, self._pipeline.metrics)
        fits = choice.fingerprint in ("", version.policy.fingerprint)
        if self.version:
            if not fits or normalize_name(choice.policy) not in ("", version.name):
                raise ObservationError(f"this stream keeps {version}; open a new one for another")
        elif not fits:
            problem = f"it does not have the checkpoint {choice.fingerprint[:80]!r} now"
            raise EndStream(StatusCode.FAILED_PRECONDITION, problem)
        else:
            self.take(version)
            self._canary_name = normalize_name(choice.robot) if request.HasField("choice") else None
        return version

    def join(self, request: pb.InferRequest) -> pb.Joined | None:
        """None if there is no room for the robot. Raises EndStream or ObservationError."""
        join, presence, dispatcher = request.join, self._presence, self._pipeline.dispatcher
        if not all(0 <= value < math.inf for value in (join.requests_per_second, join.deadline_ms)):
            raise ObservationError("a join's rate and deadline must be finite, and 0 or more")
        try:
            name = join.name and read_robot_name(join.name)
        except ValueError as error:
            raise ObservationError(str(error)) from None
        if dispatcher.watchdog.is_stuck:
            raise EndStream(StatusCode.UNAVAILABLE, "its engine is stuck")
        version, robot_id = self.version_for(request), join.robot_id[:_LONGEST_ID]
        if rate := join.requests_per_second:
            deadline = join.deadline_ms / 1e3 or 1 / rate
            needs = needs_of(version, rate, deadline, join.cameras, robot_id)
            if not dispatcher.admit(self._robot, needs):
                if version.role == "canary" and self._canary_name:
                    version.pass_over(self._canary_name, time.monotonic())
                return None
        self._pipeline.joined.add(self._robot)
        version.robots += 1
        presence.name, presence.id = name or presence.name, robot_id or presence.id
        presence.sends_status = bool(name)
        self._roster.add(presence)
        self._robot.log.name(name or robot_id or self._robot.log.robot)
        self._robot.log.write(logging.INFO, "a robot joined", policy=version.name or None)
        return pb.Joined(
            fingerprint=version.policy.fingerprint,
            policy_name=version.name,
            takes_status=bool(name),
            takes_episodes=True,
        )

    def notice_of_update(self, now: float) -> pb.InferResponse | None:
        """Once, when a robot that has joined should start its next episode on another version."""
        if not (self.version and self.has_joined) or self._knows_it_is_outdated:
            return None
        if self._catalog.assigned(self.version.name, self._canary_name or "", now) is self.version:
            return None
        self._knows_it_is_outdated = True
        is_older_client = self._canary_name is None  # on draining, it also waits for a reset
        return pb.InferResponse(
            notice=pb.NOTICE_DRAINING if is_older_client else pb.NOTICE_OUTDATED
        )

    def check_expiry(self, now: float) -> None:
        if (version := self.version) and now >= version.expires_at and not self.eviction:
            details = f"the checkpoint {version} was replaced or removed, and its time has run out"
            self._evict(StatusCode.FAILED_PRECONDITION, details, logging.WARNING)
            self._pipeline.metrics.streams_expired.inc()

    def give_up_old_place(self) -> None:
        """The robot is between episodes, and has found no room on its new checkpoint.

        Two checkpoints at once take more of the device than one. If every such robot kept its
        place, none could move, and all would be stopped in mid-episode when their time ran out.
        """
        if (version := self.version) and version.role == "old" and not self.eviction:
            details = f"it is full: this robot waits until enough others have left {version}"
            self._evict(StatusCode.RESOURCE_EXHAUSTED, details, logging.INFO)
            self._presence.is_replaced = True  # so it is not listed as cut off

    def count_episode(self, episode: pb.Episode) -> None:
        if not 0 < len(episode.id) <= _LONGEST_ID:
            raise ObservationError(f"an episode's id must have 1 to {_LONGEST_ID} characters")
        if not self._pipeline.metrics.policies.count_episode(episode):
            raise ObservationError("this replica has not had that episode's checkpoint lately")

    def no_room(self, details: str) -> EndStream:
        self._pipeline.metrics.robots_refused.inc()
        return EndStream(StatusCode.RESOURCE_EXHAUSTED, details)

    def leave(self) -> None:
        """It may be called again."""
        if self.has_left:
            return
        self.has_left = True
        self._pipeline.dispatcher.leave(self._robot)
        self._roster.remove(self._presence)
        if (version := self.version) is None:
            return
        is_lost = self._presence.is_lost
        version.streams -= 1
        version.keep_until(
            time.monotonic() + (_RETURN_SECONDS if is_lost else catalog.CONNECT_SECONDS)
        )
        if self.has_joined:
            self._pipeline.joined.remove(self._robot)
            version.robots -= 1
            if is_lost:
                self._robot.log.write(logging.WARNING, "a robot was cut off")
            else:
                self._robot.log.write(logging.INFO, "a robot left")

    def _evict(self, code: StatusCode, details: str, log_level: int) -> None:
        self.eviction = EndStream(code, details)
        self._robot.log.write(log_level, f"ending a stream: {details}")


def needs_of(
    version: Version, rate: float, deadline: float, cameras: int = 0, robot_id: str = ""
) -> Needs:
    """With no `cameras`, for a robot that sends them all."""
    recipe = version.policy.transforms.recipe
    most_cameras = len(recipe.model_cameras)
    return Needs(
        version.policy.engine,
        rate,
        deadline,
        cameras=min(cameras or most_cameras, most_cameras) + len(recipe.black_slots),
        tokens=recipe.max_prompt_tokens // 2,  # until its first request shows
        robot_id=robot_id,
    )
