"""One robot's ticks: all that `Controller` decides, with no thread, socket or clock."""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from pi0_client.control.action_buffer import ActionBuffer, Delay, Ticket
from pi0_client.control.continuity import Floats
from pi0_client.control.guards import Guards
from pi0_client.control.options import Options
from pi0_client.control.pace import Pace
from pi0_client.control.sensors import CameraSet, FrozenCameras, check_stamps
from pi0_client.control.snapshot import FrameCopier, Frames
from pi0_client.errors import (
    InferenceFailed,
    InvalidObservation,
    PolicyError,
    RobotHeld,
    ServerUnavailable,
    Superseded,
)
from pi0_client.wire.replies import Chunk, Description
from pi0_client.wire.requests import read_state

log = logging.getLogger(__name__)

_FAILURES_BEFORE_RAISING = 3
_WASTED_BEFORE_WARNING = 20  # requests in a row


@dataclass
class Statistics:
    ticks: int = 0
    idle_ticks: int = 0  # `step` returned None
    starved_ticks: int = 0  # of those, the ones on which a moving robot had run out of actions
    requests: int = 0
    chunks: int = 0
    dropped_chunks: int = 0  # too old, not continuing the motion, or for an older prompt or episode
    refused_observations: int = 0
    refused_joins: int = 0  # searches that found only full replicas
    moves: int = 0  # between replicas, reconnections included
    buffered: int = 0
    tick_hz: float | None = None  # as measured
    delay_steps: int | None = None  # the longest recent wait for a chunk
    address: str | None = None
    fingerprint: str | None = None  # of the latest chunk
    policy_name: str | None = None  # likewise
    far_state: tuple[int, ...] = ()  # likewise
    jpeg_quality: int | None = None  # None while frames are sent uncompressed
    dropped_records: int = 0  # entries that a slow or full disk kept out of the recording
    held: bool = False  # by an operator
    problem: str | None = None  # why no replica takes this robot, or else why `step` gave None


class Hold(NamedTuple):
    number: int = 0  # so that a hold which ends between two ticks still drops the actions
    reason: str | None = None  # None while the robot may move


class Observation(NamedTuple):
    """As the robot's program passed it, so nothing is checked or copied yet."""

    images: Mapping[str, Any]
    state: ArrayLike
    prompt: str
    stamps: Mapping[str, float] = {}


class Request(NamedTuple):
    ticket: Ticket
    episode: int
    fingerprint: str  # of the checkpoint that its observation was checked against
    frames: Frames
    prompt: str
    starved_ticks: int  # since the robot started
    seed: int | None = None


class Reply(NamedTuple):
    request: Request
    outcome: Chunk | Exception
    delay: Delay = Delay(0.0)


def chunk_seed(seed: int, *place: int) -> int:
    """From a chunk's place in a run, so that a retry or a lost reply shifts no later chunk."""
    return int(np.random.SeedSequence(seed, spawn_key=place).generate_state(1, np.uint64)[0])


class ControlLoop:
    """Each tick: `begin_tick`, `take` each reply, send any `next_request`, then `next_action`."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._pace, self._guards = Pace(options.hz), Guards(options.limits, options.max_step)
        self._cameras, self._frozen = CameraSet(options.absent_cameras), FrozenCameras(options.hz)
        self._copier = FrameCopier()
        self._description: Description | None = None  # these two come with the first replica
        self._buffer: ActionBuffer | None = None
        self._prompt: str | None = None
        self._reset_at = -math.inf
        self._failures = self._wasted_requests = 0
        self._is_at_rest = True
        self.setback: str | None = None  # the latest reason for having no actions
        self._counts = Statistics()
        self._episode_steps = 0
        self.episode = 0
        self.episode_checkpoints: dict[str, str] = {}  # from a fingerprint to its policy's name
        self.hold = Hold()

    @property
    def statistics(self) -> Statistics:
        buffer = self._buffer
        return replace(
            self._counts,
            buffered=len(buffer or ()),
            tick_hz=self._pace.hz,
            delay_steps=None if buffer is None else buffer.delay_steps,
        )

    @property
    def next_action_at(self) -> float | None:
        """None if there is no action to come."""
        return self._pace.next_action_at if self._buffer else None

    @property
    def awaits_chunk(self) -> bool:
        return self._buffer is not None and self._buffer.ticket is not None

    @property
    def tick_counts(self) -> tuple[int, int]:
        """The ticks with an action, and the starved ones."""
        return 0 if self._buffer is None else self._buffer.executed, self._counts.starved_ticks

    @property
    def problem(self) -> str | None:
        """Why the last tick had no action."""
        return self._counts.problem

    def obey(self, hold: Hold) -> None:
        if hold.number != self.hold.number:
            self.drop_actions("an operator held this robot")
        self.hold = hold

    def pending(self) -> Floats:
        """The actions that follow the last one handed out, as far as the guards would pass them."""
        buffer, description = self._buffer, self._description
        if not buffer or description is None or self._is_at_rest:
            return np.empty((0, description.action_dim if description else 0), np.float32)
        return self._guards.safe_start(buffer.pending(), description)

    def reset(self, now: float) -> None:
        self.episode, self._reset_at, self._episode_steps = self.episode + 1, now, 0
        self.episode_checkpoints = {}
        self._guards.forget()
        self._frozen.new_episode()
        self.drop_actions("reset() was called")

    def drop_actions(self, why: str) -> None:
        self.setback, self._is_at_rest = why, True
        if self._buffer is not None:
            self._buffer.clear()

    def abort_tick(self, error: BaseException) -> None:
        """The tick may have ended anywhere, so the robot starts again from rest."""
        self._counts.refused_observations += isinstance(error, InvalidObservation)
        self.drop_actions(f"step() raised {error!r}")
        self._counts.problem = self.setback

    def discount_wait(self, seconds: float) -> None:
        self._pace.discount_wait(seconds)

    def begin_tick(self, now: float, prompt: str, description: Description | None) -> None:
        self._counts.ticks += 1
        if description is not None and description is not self._description:
            if self._buffer is None:
                self._buffer = ActionBuffer(self._options, description)
            self._buffer.adapt_to(description)
            self._description = description
        if prompt != self._prompt and self._prompt is not None:
            self.drop_actions("the prompt changed")
        self._prompt = prompt
        if self._buffer is not None and not self._options.stop_and_wait:
            if self._pace.is_pause(now):
                self.drop_actions("the calls to step() paused")
            elif self._buffer.is_overdue(now):
                self.drop_actions("step() is called too slowly, and the actions grew old")
            self._pace.record_tick(now, bool(self._buffer))

    def take(self, reply: Reply, now: float, state: ArrayLike) -> Chunk | None:
        """Return the reply's chunk, if the robot will now follow it."""
        buffer, ticket, outcome = self._buffer, reply.request.ticket, reply.outcome
        self._copier.give_back(reply.request.frames)
        if buffer is None or ticket is not buffer.ticket:
            self._counts.dropped_chunks += isinstance(outcome, Chunk)
            return None
        if not isinstance(outcome, Chunk):
            buffer.ticket = None  # so the next request goes out on this tick
            self._retry_or_raise(outcome)
            return None
        self._failures = 0
        if misfit := buffer.splice(ticket, outcome, reply.delay, now, read_state(state)):
            self._counts.dropped_chunks += 1
            self.setback = f"the last chunk was dropped, since {misfit}"
            return None
        if outcome.far_state and not self._counts.far_state:
            log.warning("the state is far from the training data at %s", list(outcome.far_state))
        self._counts.chunks += 1
        self._wasted_requests = 0
        self._counts.fingerprint, self._counts.far_state = outcome.fingerprint, outcome.far_state
        self._counts.policy_name = outcome.policy_name or None
        self.episode_checkpoints[outcome.fingerprint] = outcome.policy_name
        self.setback = None
        return outcome

    def next_request(self, now: float, observation: Observation) -> Request | None:
        buffer, description, options = self._buffer, self._description, self._options
        if buffer is None or description is None or not buffer.is_due(now):
            return None
        if self.hold.reason is not None:
            return None
        if problem := options.problem_with(description):
            raise PolicyError(problem)
        images, stamps = observation.images, observation.stamps
        selected = self._cameras.select(description, images)
        if old := check_stamps(stamps, images, now, self._reset_at, options.max_sensor_age):
            self.setback = f"the readings of {old} are from before reset()"
            return None
        state = read_state(observation.state)
        frames, has_changed = self._copier.copy(selected)
        if not options.allow_frozen_cameras:
            ignored = {n for c in description.cameras if c.use == "ignored" for n in c.names}
            shown = [name for name in frames if name not in ignored]
            self._frozen.check(shown, has_changed, buffer.executed, state, buffer.continuity)
        self._counts.requests += 1
        if self._wasted_requests == _WASTED_BEFORE_WARNING:  # as with reset() on every tick
            log.warning(
                "this robot has used no chunk of its last %d requests; the latest cause: %s",
                *(self._wasted_requests, self.setback),
            )
        self._wasted_requests += 1
        ticket = buffer.issue(now, state)
        starved, seed = self._counts.starved_ticks, options.seed
        if seed is not None:
            seed = chunk_seed(seed, self.episode, self._episode_steps)
        fingerprint, prompt = description.fingerprint, observation.prompt
        return Request(ticket, self.episode, fingerprint, frames, prompt, starved, seed)

    def next_action(self, now: float, state: ArrayLike) -> Floats | None:
        buffer, description, counts = self._buffer, self._description, self._counts
        if self.hold.reason is not None:
            return self._no_action(self.hold.reason)
        if buffer is None or description is None:
            return self._no_action("no replica has taken this robot yet")
        if (action := buffer.peek()) is None:
            counts.starved_ticks += buffer.in_motion
            self._is_at_rest = True
            return self._no_action(self._why_empty(buffer, description))
        if not self._options.stop_and_wait and now < self._pace.next_action_at:
            return self._no_action(f"step() is called faster than hz={self._options.hz:g}")
        self._guards.check(action, state, description, self._is_at_rest)
        buffer.advance()
        self._episode_steps += 1
        if not self._options.stop_and_wait:
            self._pace.record_action(now)
        self._is_at_rest, counts.problem = False, None
        return action

    def _why_empty(self, buffer: ActionBuffer, description: Description) -> str:
        what = "the next chunk is late" if buffer.in_motion else "it is waiting for a chunk"
        why, hz = self.setback, self._options.hz
        takes, lasts = (buffer.delay_steps or 0) / hz, description.horizon / hz
        if not why and buffer.in_motion and 2 * takes > lasts:  # too slow for unbroken motion
            why = f"a chunk takes {takes:.2g} s to come, and has only {lasts:.2g} s of actions"
        return f"{what}: {why}" if why else what

    def _no_action(self, why: str) -> Floats | None:
        self._counts.idle_ticks += 1
        self._counts.problem = why
        return None

    def _retry_or_raise(self, error: Exception) -> None:
        self.setback = str(error)
        if isinstance(error, InferenceFailed):
            self._failures = (self._failures + 1) % _FAILURES_BEFORE_RAISING
            if self._failures:
                return
        if not isinstance(error, ServerUnavailable | Superseded | RobotHeld):
            raise error
