"""What the server says, as plain Python values."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pi0_client.errors import InferenceFailed, InvalidObservation, RobotHeld, ServerBusy, Superseded
from pi0_client.wire.matrices import read_values
from pi0_client.wire.names import by_name
from pi0_proto import policy_pb2 as pb

_ALWAYS_KNOWN = ("state_dim", "action_dim", "raw_units")
_MAY_BE_UNKNOWN = ("state_names", "action_names", "control_hz")


@dataclass(frozen=True)
class Camera:
    key: str
    names: tuple[str, ...]  # every name that it may be sent by
    use: str  # "required", "optional", "empty" (trained without it) or "ignored"


class Ranges(NamedTuple):
    """Where the training data lay, for each joint, in robot units."""

    low: tuple[float, ...]
    high: tuple[float, ...]


@dataclass(frozen=True)
class Description:
    """The policy's interface. policy.proto explains each field."""

    policy: str
    fingerprint: str
    cameras: tuple[Camera, ...]
    image_size: int
    resize_rule: str
    state_dim: int
    state_names: tuple[str, ...]
    action_dim: int
    action_names: tuple[str, ...]
    horizon: int
    n_action_steps: int
    control_hz: float | None
    noise_dim: int
    raw_units: bool
    max_message_bytes: int
    max_frame_pixels: int
    max_prompt_bytes: int
    max_prompt_tokens: int
    max_streams: int
    engine: str
    rtc_mode: str
    robots: int
    state_ranges: Ranges | None
    action_ranges: Ranges | None
    policy_name: str = ""  # empty if the server gives its only policy no name

    @property
    def checkpoint(self) -> str:
        """For people to read."""
        return name_checkpoint(self.policy_name, self.fingerprint)

    @property
    def state_keys(self) -> tuple[str, ...]:
        """The keys of a state that is a dict. LeRobot's checkpoints name only their actions, and
        its robots report the joints that they command, in the same order."""
        return self.state_names or (self.action_names if self.state_dim == self.action_dim else ())

    def conflicts_with(self, other: "Description") -> list[str]:
        """The fields by which the same numbers would mean another motion to the two."""
        ours, theirs = vars(self), vars(other)
        known = [name for name in _MAY_BE_UNKNOWN if ours[name] and theirs[name]]
        return [name for name in (*_ALWAYS_KNOWN, *known) if ours[name] != theirs[name]]


@dataclass(frozen=True)
class Timings:
    prepare_ms: float
    queue_ms: float
    vision_ms: float
    prefix_ms: float
    denoise_ms: float
    total_ms: float
    batch_size: int

    @property
    def model_ms(self) -> float:
        return self.vision_ms + self.prefix_ms + self.denoise_ms


@dataclass(frozen=True, eq=False)
class Chunk:
    actions: NDArray[np.float32]  # [horizon, action_dim], in robot units
    masked_cameras: tuple[str, ...]
    fingerprint: str
    timings: Timings
    zero_filled: bool = False  # see the recipe's zero_fill_short_chunks
    far_state: tuple[int, ...] = ()  # the joints that were far from the training data
    continued_steps: int = 0  # the first rows, which were made to follow the leftover
    action_names: tuple[str, ...] = ()
    policy_name: str = ""

    @property
    def named_actions(self) -> list[dict[str, float]]:
        return [by_name(action, self.action_names) for action in self.actions]


_TIMINGS = attrgetter(*(field.name for field in fields(Timings)))


def name_checkpoint(policy_name: str, fingerprint: str) -> str:
    return f"{policy_name!r} ({fingerprint})" if policy_name else fingerprint


def read_description(message: pb.DescribeResponse) -> Description:
    values = {
        name: getattr(part, name)
        for part in (message, message.limits)
        for name in part.DESCRIPTOR.fields_by_name
    }
    values.update(
        cameras=tuple(
            Camera(camera.key, tuple(camera.names), enum_name(pb.CameraUse, camera.use))
            for camera in message.cameras
        ),
        resize_rule=enum_name(pb.ResizeRule, message.resize_rule),
        rtc_mode=enum_name(pb.RtcMode, message.rtc_mode),
        state_names=tuple(message.state_names),
        action_names=tuple(message.action_names),
        control_hz=message.control_hz or None,
        state_ranges=_ranges(message.state_ranges),
        action_ranges=_ranges(message.action_ranges),
    )
    return Description(**{field.name: values[field.name] for field in fields(Description)})


def read_chunk(response: pb.InferResponse, description: Description) -> Chunk:
    """Raise the response's error, if it has one."""
    if response.HasField("superseded"):
        raise Superseded("a newer request took this one's place")
    if response.error.code == pb.ERROR_CODE_INVALID_OBSERVATION:
        raise InvalidObservation(response.error.message)
    if response.error.code == pb.ERROR_CODE_BUSY:
        raise ServerBusy(response.error.message)
    if response.error.code == pb.ERROR_CODE_HELD:
        raise RobotHeld(response.error.message)
    if not response.HasField("chunk"):
        raise InferenceFailed(response.error.message or "the server sent no chunk")
    chunk, shape = response.chunk, (description.horizon, description.action_dim)
    actions = read_values(chunk.actions)
    if actions.size != shape[0] * shape[1] or not np.isfinite(actions).all():
        raise InferenceFailed(f"the server's chunk is not {shape} finite values")
    return Chunk(
        actions.reshape(shape),
        tuple(chunk.masked_cameras),
        chunk.fingerprint,
        Timings(*_TIMINGS(chunk.timings)),
        chunk.zero_filled,
        tuple(chunk.far_state),
        chunk.continued_steps,
        description.action_names,
        description.policy_name,
    )


def _ranges(ranges: Sequence[pb.Range]) -> Ranges | None:
    return Ranges(tuple(r.low for r in ranges), tuple(r.high for r in ranges)) if ranges else None


def enum_name(enum: Any, value: int) -> str:
    """RESIZE_RULE_BILINEAR is "bilinear". A value from a newer server is "unspecified"."""
    name: str = enum.Name(value if value in enum.values() else 0)
    return name.split("_", 2)[2].lower()
