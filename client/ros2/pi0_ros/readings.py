"""What the sensors last said. It reads ROS messages, but needs no ROS itself."""

import io
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from pi0_client import Description, InvalidObservation

# For each encoding, the bytes in a pixel, and where red, green and blue are among them.
_ENCODINGS = {
    "rgb8": (3, np.s_[:3]),
    "rgba8": (4, np.s_[:3]),
    "bgr8": (3, np.s_[::-1]),
    "bgra8": (4, np.s_[2::-1]),
    "mono8": (1, np.s_[:]),
}


class Joints(NamedTuple):
    """The robot's names for the values of a state and of an action, in the checkpoint's order."""

    sensed: list[str]
    commanded: list[str]


def name_joints(description: Description, sensed: list[str], commanded: list[str]) -> Joints:
    """`sensed` and `commanded` are the node's parameters, which may be empty."""
    if moved := [n for n in description.action_names + description.state_names if ".vel" in n]:
        raise InvalidObservation(
            f"this node handles only positions, and the checkpoint has {moved}"
        )
    if not sensed and description.state_keys in ((), description.action_names):
        sensed = commanded
    joints = Joints(
        sensed or [name.removesuffix(".pos") for name in description.state_keys],
        commanded or [name.removesuffix(".pos") for name in description.action_names],
    )
    for parameter, names, size, known in (
        ("joints", joints.commanded, description.action_dim, description.action_names),
        ("state_joints", joints.sensed, description.state_dim, description.state_keys),
    ):
        theirs = [name.removesuffix(".pos") for name in known]
        is_reordered = any(
            name in theirs and theirs.index(name) != at for at, name in enumerate(names)
        )
        if len(names) != size or len(set(names)) != size or is_reordered:
            raise InvalidObservation(
                f"set the parameter {parameter!r} to the robot's names for the checkpoint's {size} "
                f"joints, in its order{f': {theirs}' if theirs else ''}"
            )
    return joints


def name_topics(cameras: Sequence[str]) -> dict[str, str]:
    """Each camera's topic: the last part of its name, or more where cameras share that part."""
    endings, topics = [camera.rpartition(".")[2] for camera in cameras], {}
    for camera, ending in zip(cameras, endings, strict=True):
        longer = camera.removeprefix("observation.images.").replace(".", "_")
        topics[camera] = f"images/{ending if endings.count(ending) == 1 else longer}"
    if len(set(topics.values())) < len(cameras):
        raise ValueError(f"two of the cameras {[*cameras]} would share a topic")
    return topics


class Readings:
    """Times are seconds on ROS's clock. Nothing from before `since` is kept."""

    def __init__(self, since: float = -math.inf) -> None:
        self._since = since
        self._positions: dict[str, tuple[float, float]] = {}  # the time, and the position
        self._images: dict[str, Any] = {}
        self._decoded: dict[str, NDArray[np.uint8]] = {}

    def add_joint_state(self, message: Any) -> None:
        """An arm and its gripper often have a message each, so joints are kept one by one."""
        if len(message.position) != len(message.name):  # such as one with only velocities
            return
        at = _seconds(message)
        for name, position in zip(message.name, message.position, strict=True):
            if at >= self._positions.get(name, (self._since,))[0]:
                self._positions[name] = at, position

    def add_image(self, camera: str, message: Any) -> None:
        last = self._images.get(camera)
        if _seconds(message) >= (self._since if last is None else _seconds(last)):
            self._images[camera] = message
            self._decoded.pop(camera, None)

    def missing(self, cameras: Sequence[str], joints: Sequence[str]) -> list[str]:
        return [c for c in cameras if c not in self._images] + [
            joint for joint in joints if joint not in self._positions
        ]

    def state(self, joints: Sequence[str]) -> list[float]:
        return [self._positions[joint][1] for joint in joints]

    def frames(self) -> dict[str, NDArray[np.uint8]]:
        for camera in self._images.keys() - self._decoded.keys():
            self._decoded[camera] = _decode(self._images[camera], camera)
        return dict(self._decoded)

    def stamps(self, joints: Sequence[str]) -> dict[str, float]:
        """The state is as old as its oldest joint."""
        stamps = {camera: _seconds(message) for camera, message in self._images.items()}
        return stamps | {"state": min(self._positions[joint][0] for joint in joints)}


def _seconds(message: Any) -> float:
    return float(message.header.stamp.sec + message.header.stamp.nanosec / 1e9)


def _decode(message: Any, camera: str) -> NDArray[np.uint8]:
    """From an Image or a CompressedImage to RGB."""
    try:
        if not hasattr(message, "encoding"):
            with Image.open(io.BytesIO(message.data), formats=("JPEG", "PNG")) as image:
                return np.asarray(image.convert("RGB"))
        if message.encoding not in _ENCODINGS:
            raise ValueError(f"its encoding is {message.encoding!r}, not one of {[*_ENCODINGS]}")
        (depth, colours), height, width = (
            _ENCODINGS[message.encoding],
            message.height,
            message.width,
        )
        rows = np.frombuffer(message.data, np.uint8).reshape(height, message.step)  # maybe padded
        pixels = rows[:, : width * depth].reshape(height, width, depth)[..., colours]
        return np.broadcast_to(pixels, (height, width, 3))
    except (OSError, ValueError) as error:
        raise InvalidObservation(f"cannot read the image of {camera!r}: {error}") from error
