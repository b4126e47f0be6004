"""The robot's control loop: one call per tick, which never blocks."""

import math
import time
import uuid
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from numpy.typing import ArrayLike

from pi0_client.client import DEFAULT_ADDRESS, DEFAULT_TIMEOUT
from pi0_client.control.action_buffer import ActionBuffer, Actions
from pi0_client.control.pace import Pace
from pi0_client.control.snapshot import CameraSet, FrameCopier
from pi0_client.credentials import ANONYMOUS, Credentials
from pi0_client.errors import (
    InferenceFailed,
    PolicyError,
    PolicyTimeout,
    ServerUnavailable,
    Superseded,
)
from pi0_client.link.link import Job, Link, Reply
from pi0_client.wire.replies import Chunk, Description
from pi0_client.wire.requests import build_request, read_frames, read_state, write_matrix
from pi0_proto import policy_pb2 as pb

_FAILURES_BEFORE_RAISING = 3


@dataclass
class Statistics:
    ticks: int = 0
    idle_ticks: int = 0  # `step` returned None
    starved_ticks: int = 0  # of those, the ones on which a moving robot had run out of actions
    requests: int = 0
    chunks: int = 0
    dropped_chunks: int = 0  # stale, or for an older prompt or episode
    refused_observations: int = 0
    refused_joins: int = 0  # searches that found only full replicas
    moves: int = 0  # between replicas, reconnections included
    buffered: int = 0
    tick_hz: float | None = None  # as measured
    delay_steps: int | None = None  # the longest recent wait for a chunk
    address: str | None = None
    fingerprint: str | None = None  # of the latest chunk
    problem: str | None = None  # why no replica takes this robot


class Controller:
    """Buffers action chunks and asks for the next in time. Use it from one thread.

    docs/client.md explains each option.
    """

    def __init__(
        self,
        addresses: str | Sequence[str] = DEFAULT_ADDRESS,
        hz: float = 50,
        *,
        credentials: Credentials = ANONYMOUS,
        replan_after: int | None = None,
        stop_and_wait: bool = False,
        rtc: bool = True,
        absent_cameras: Collection[str] = (),
        allow_other_hz: bool = False,
        allow_checkpoint_change: bool = False,
        bgr: bool = False,
        jpeg_quality: int | None = None,
        on_chunk: Callable[[Chunk, float], None] | None = None,
    ) -> None:
        addresses = addresses.split(",") if isinstance(addresses, str) else addresses
        if not (addresses and 0 < hz < math.inf and (replan_after is None or replan_after >= 1)):
            raise ValueError("Controller needs an address, a positive hz, and replan_after >= 1")
        self._hz, self._replan_after, self._stop_and_wait = hz, replan_after, stop_and_wait
        self._rtc, self._allow_other_hz = rtc, allow_other_hz
        self._bgr, self._jpeg_quality, self._on_chunk = bgr, jpeg_quality, on_chunk
        self._cameras = CameraSet(
            [absent_cameras] if isinstance(absent_cameras, str) else absent_cameras
        )
        self._copier, self._pace = FrameCopier(), Pace(hz)
        self._buffer: ActionBuffer | None = None  # until a replica has told us its horizon
        self._prompt: str | None = None
        self._id = uuid.uuid4().hex
        self._failures = 0
        self._counts = Statistics()
        self._reported = 0, 0  # actions and starved ticks; only the link's thread uses it
        self._closed = False
        self._link = Link(
            [a.strip() for a in addresses], credentials, self._declare, not allow_checkpoint_change
        )

    def step(self, images: Mapping[str, Any], state: ArrayLike, prompt: str) -> Actions | None:
        """This tick's action, or None: then hold the robot, and do not repeat the last one."""
        if self._closed:
            raise PolicyError("the controller is closed")
        counts, action = self._counts, None
        counts.ticks += 1
        if description := self._link.interface:
            if self._buffer is None:
                self._buffer = ActionBuffer(
                    self._hz, description.horizon, self._period(description), self._stop_and_wait
                )
            buffer, now = self._buffer, time.monotonic()
            buffer.begin_tick(now)
            if prompt != self._prompt:
                self._prompt = prompt
                buffer.clear()
            try:
                while self._link.replies:
                    self._take(buffer, self._link.replies.popleft())
                if buffer.is_due() and self._link.is_up:
                    self._request(buffer, description, images, state, prompt, now)
            except Exception:
                counts.refused_observations += 1
                buffer.clear()
                raise
            action = buffer.pop()
            counts.starved_ticks += action is None and buffer.in_motion
            if not self._stop_and_wait:
                self._pace.record(now, action is not None)
        counts.idle_ticks += action is None
        return action

    def wait(self, timeout: float = DEFAULT_TIMEOUT) -> None:
        """Block until another `step` is worth calling: before the first, or after a None."""
        started, link, buffer = time.monotonic(), self._link, self._buffer
        while not self._closed:
            link.changed.clear()
            asked = buffer is not None and buffer.ticket is not None
            if buffer or link.replies or (link.is_up and not asked):
                break
            if not link.changed.wait(started + timeout - time.monotonic()):
                raise link.problem or PolicyTimeout(f"no chunk came in {timeout:g} s")
        if buffer is not None:
            buffer.excuse(time.monotonic() - started)

    def reset(self) -> None:
        """Start an episode: drop all actions, and allow a move to another checkpoint."""
        self._link.episode += 1
        if self._buffer is not None:
            self._buffer.clear()

    @property
    def description(self) -> Description | None:
        """None until a replica has taken this robot."""
        return self._link.interface

    @property
    def statistics(self) -> Statistics:
        link, buffer, connection = self._link, self._buffer, self._link.connection
        return replace(
            self._counts,
            refused_joins=link.refusals,
            moves=link.moves,
            buffered=len(buffer or ()),
            tick_hz=self._pace.hz,
            delay_steps=None if buffer is None else buffer.delay_steps,
            address=connection.address if connection and not connection.broken else None,
            problem=str(link.problem) if link.problem else None,
        )

    def close(self) -> None:
        self._closed = True
        self._link.close()

    def __enter__(self) -> "Controller":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _period(self, description: Description) -> int:
        """The steps from one request to the next."""
        horizon, steps = description.horizon, description.n_action_steps
        if self._stop_and_wait:
            return min(self._replan_after or steps, horizon)
        # The last quarter is kept for the time that the next chunk takes.
        return max(min(self._replan_after or min(steps, horizon // 2), horizon * 3 // 4), 1)

    def _declare(self, description: Description) -> pb.Join:
        period = self._period(description)
        return pb.Join(
            robot_id=self._id,
            requests_per_second=0 if self._stop_and_wait else self._hz / period,
            deadline_ms=1e3 * (description.horizon - period) / self._hz,
            cameras=len(self._cameras.expected(description)),
        )

    def _take(self, buffer: ActionBuffer, reply: Reply) -> None:
        ticket, outcome, arrived_at = reply
        if isinstance(outcome, Chunk):
            self._failures = 0
            if not buffer.splice(ticket, outcome.actions, arrived_at):
                self._counts.dropped_chunks += 1
                return
            self._counts.chunks += 1
            self._counts.fingerprint = outcome.fingerprint
            if self._on_chunk:
                self._on_chunk(outcome, arrived_at - ticket.issued_at)
        elif ticket is buffer.ticket:
            buffer.forget(ticket)  # so the next request goes out on this tick
            if isinstance(outcome, InferenceFailed):
                self._failures = (self._failures + 1) % _FAILURES_BEFORE_RAISING
                if self._failures:
                    return
            if not isinstance(outcome, ServerUnavailable | Superseded):
                raise outcome

    def _request(
        self,
        buffer: ActionBuffer,
        description: Description,
        images: Mapping[str, Any],
        state: ArrayLike,
        prompt: str,
        now: float,
    ) -> None:
        trained_hz = description.control_hz
        if trained_hz and abs(self._hz / trained_hz - 1) > 0.01 and not self._allow_other_hz:
            raise PolicyError(
                f"the checkpoint was trained at {trained_hz:g} Hz, so at hz={self._hz:g} the robot "
                "would move at the wrong speed; pass allow_other_hz=True if you mean that"
            )
        self._cameras.check(description, images)
        if connection := self._link.connection:  # another checkpoint may have another period
            buffer.replan_after = self._period(connection.description)
        frames, vector, ticket = self._copier.copy(images), read_state(state), buffer.issue(now)
        starved = self._counts.starved_ticks

        def build(replica: Description) -> pb.InferRequest:
            """On the link's thread."""
            request = build_request(
                replica, read_frames(frames), vector, prompt,
                bgr=self._bgr, jpeg_quality=self._jpeg_quality,
            )  # fmt: skip
            self._copier.give_back(frames)
            if self._rtc and len(ticket.leftover):
                write_matrix(request.leftover.actions, ticket.leftover)
                request.leftover.delay_steps = ticket.delay_steps
            request.report.starved_ticks = starved - self._reported[1]
            request.report.ticks = (
                ticket.executed - self._reported[0] + request.report.starved_ticks
            )
            self._reported = ticket.executed, starved
            return request

        self._counts.requests += 1
        self._link.submit(Job(ticket, self._link.episode, build))
