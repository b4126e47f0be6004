"""The robot's control loop: one call per tick, which never blocks."""

import socket
import time
import uuid
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, overload

import numpy as np
from numpy.typing import ArrayLike

from pi0_client.client import DEFAULT_ADDRESS, DEFAULT_TIMEOUT
from pi0_client.control.continuity import Floats
from pi0_client.control.loop import ControlLoop, Observation, Statistics
from pi0_client.control.options import Options
from pi0_client.control.sensors import on_monotonic_clock
from pi0_client.credentials import ANONYMOUS, Credentials
from pi0_client.errors import PolicyError, PolicyTimeout
from pi0_client.link.channel import read_addresses
from pi0_client.link.link import Link
from pi0_client.recording.entries import Source
from pi0_client.recording.recorder import DEFAULT_MEGABYTES, Recorder, Track
from pi0_client.wire.names import (
    LONGEST_ROBOT_NAME,
    Joints,
    by_name,
    check_action_names,
    read_policy_name,
    read_robot_name,
)
from pi0_client.wire.replies import Chunk, Description, name_checkpoint
from pi0_client.wire.requests import order_state
from pi0_proto import policy_pb2 as pb


class Controller:
    """Buffers action chunks and asks for the next in time. Use it from one thread.

    docs/client.md explains each option.
    """

    def __init__(
        self,
        addresses: str | Sequence[str] = DEFAULT_ADDRESS,
        hz: float = 50,
        *,
        policy: str | None = None,
        credentials: Credentials = ANONYMOUS,
        name: str | None = None,
        replan_after: int | None = None,
        stop_and_wait: bool = False,
        rtc: bool = True,
        limits: tuple[Joints, Joints] | None = None,
        max_step: Joints | None = None,
        seed: int | None = None,
        max_sensor_age: float = 0.5,
        absent_cameras: Collection[str] = (),
        allow_other_hz: bool = False,
        allow_checkpoint_change: bool = False,
        allow_frozen_cameras: bool = False,
        bgr: bool = False,
        compress: bool = True,
        jpeg_quality: int | None = None,
        record: str | Path | None = None,
        record_megabytes: float = DEFAULT_MEGABYTES,
        on_chunk: Callable[[Chunk, float], None] | None = None,
    ) -> None:
        addresses = read_addresses(addresses)
        policy = read_policy_name(policy)
        name = read_robot_name(socket.gethostname()[:LONGEST_ROBOT_NAME] if name is None else name)
        absent_cameras = frozenset(
            [absent_cameras] if isinstance(absent_cameras, str) else absent_cameras
        )
        options = Options.among(locals())
        self._on_chunk = on_chunk
        self._loop = ControlLoop(options)
        self._track = None
        if record is not None:
            recorder = Recorder(record, record_megabytes, owner=options.name)
            self._track = Track(recorder, Source(options.name, hz))
        self._link = Link(addresses, credentials, options, self._track)
        # A Controller that is dropped without `close` gives up its thread and its replica too.
        self._stop_link = weakref.finalize(self, self._link.stop)

    @overload
    def step(
        self, images: Mapping[str, Any], state: Mapping[str, float], prompt: str,
        *, stamps: Mapping[str, float] | None = None,
    ) -> dict[str, float] | None: ...  # fmt: skip

    @overload
    def step(
        self, images: Mapping[str, Any], state: ArrayLike, prompt: str,
        *, stamps: Mapping[str, float] | None = None,
    ) -> Floats | None: ...  # fmt: skip

    def step(
        self,
        images: Mapping[str, Any],
        state: Joints,
        prompt: str,
        *,
        stamps: Mapping[str, float] | None = None,
    ) -> Floats | dict[str, float] | None:
        """This tick's action, or None: then hold the robot, and do not repeat the last one.

        The action is a dict by name if the state is.
        """
        if not self._stop_link.alive:
            raise PolicyError("the controller is closed")
        loop, link, now = self._loop, self._link, time.monotonic()
        by_names = isinstance(state, Mapping)
        try:
            status = link.status
            loop.obey(status.hold)
            loop.begin_tick(now, prompt, status.description)
            if (description := status.description) is None:
                loop.next_action(now, ())  # None, since no replica has taken the robot
                if self._track:
                    self._track.tick((), None, loop.problem)
                return None
            vector = order_state(state, description)
            if by_names:
                check_action_names(description.action_names)
            taken = [(loop.take(reply, now, vector), reply.delay) for reply in link.take_replies()]
            read_at = {} if stamps is None else on_monotonic_clock(stamps, now, time.time())
            observation = Observation(images, vector, prompt, read_at)
            if status.address and (request := loop.next_request(now, observation)):
                link.submit(request)
        except BaseException as error:  # a KeyboardInterrupt too: its caller may go on
            self._abort_tick(error)
            raise
        for chunk, delay in taken:
            if chunk and self._on_chunk:
                self._on_chunk(chunk, delay.total)
            elif not chunk and self._track:
                self._track.event("dropped_chunk", loop.setback or "")
        try:
            loop.obey(link.hold)  # the link may have confirmed one during this tick
            action = loop.next_action(now, vector)
        except BaseException as error:
            self._abort_tick(error)
            raise
        link.tick_counts = loop.tick_counts
        if self._track:
            self._track.tick(vector, action, loop.problem)
        if action is not None and by_names:
            return by_name(action, description.action_names)
        return action

    def pending(self) -> Floats:
        """[steps, action_dim]: what is planned after the action that `step` has just given.

        It ends before the first action that would break `limits` or `max_step`.
        """
        self._loop.obey(self._link.hold)
        return self._loop.pending()

    def wait(self, timeout: float = DEFAULT_TIMEOUT) -> None:
        """Block until another `step` is worth calling: before the first, or after a None.

        A hold is no fault, so while one lasts, this returns at the timeout and does not raise.
        """
        started, link, loop = time.monotonic(), self._link, self._loop
        if loop.next_action_at is not None:
            time.sleep(max(min(loop.next_action_at - started, timeout), 0))
            return
        while self._stop_link.alive:
            link.changed.clear()
            loop.obey(link.hold)
            is_held = loop.hold.reason is not None
            if link.has_replies or (link.status.address and not (loop.awaits_chunk or is_held)):
                break
            if not link.changed.wait(started + timeout - time.monotonic()):
                if is_held:
                    break
                raise link.status.problem or PolicyTimeout(f"no chunk came in {timeout:g} s")
        loop.discount_wait(time.monotonic() - started)

    def drop_actions(self) -> None:
        """Go on from a fresh observation, in the same episode and with the same checkpoint."""
        self._loop.drop_actions("drop_actions() was called")

    def reset(self, success: bool | None = None) -> None:
        """Start an episode: drop all actions, and take a newer checkpoint if there is one.

        `success` tells the server how the episode that ends here went. It does not block.
        """
        checkpoints, ended = self._loop.episode_checkpoints, None
        self._loop.reset(time.monotonic())
        is_outcome = np.ndim(success) == 0 and success in (True, False)  # type: ignore[arg-type]
        if is_outcome and len(checkpoints) == 1:  # with none or several, none has earned it
            ((fingerprint, name),) = checkpoints.items()
            ended = pb.Episode(
                id=uuid.uuid4().hex,
                policy_name=name,
                fingerprint=fingerprint,
                success=bool(success),
            )
        self._link.start_episode(self._loop.episode, ended)
        if self._track:
            if is_outcome and checkpoints:
                ran = " and ".join(
                    name_checkpoint(name, each) for each, name in checkpoints.items()
                )
                self._track.event("outcome", f"{'success' if success else 'failure'} with {ran}")
            self._track.event("reset", f"episode {self._loop.episode} begins")
        if not is_outcome and success is not None:  # only now, so that the robot has stopped
            raise ValueError(f"success must be True, False or None, not {success!r}")

    @property
    def description(self) -> Description | None:
        """Of the replica that took this robot last; None until one has."""
        return self._link.status.description

    @property
    def statistics(self) -> Statistics:
        status, counts = self._link.status, self._loop.statistics
        problem = status.hold.reason or status.problem or counts.problem
        return replace(
            counts,
            refused_joins=status.refused_joins,
            moves=status.moves,
            address=status.address,
            jpeg_quality=status.jpeg_quality,
            dropped_records=self._track.recorder.dropped if self._track else 0,
            held=status.hold.reason is not None,
            problem=str(problem) if problem else None,
        )

    def close(self) -> None:
        self._stop_link()
        self._link.join()

    def __enter__(self) -> "Controller":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _abort_tick(self, error: BaseException) -> None:
        self._loop.abort_tick(error)
        if self._track:
            self._track.event("error", repr(error))
