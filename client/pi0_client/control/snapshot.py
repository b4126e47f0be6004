"""Taking an observation out of the robot's hands, on its control thread, as cheaply as can be."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pi0_client.errors import InvalidObservation
from pi0_client.frames import as_frame_array
from pi0_client.wire.replies import Description
from pi0_client.wire.requests import check_names

Frames = dict[str, NDArray[Any]]


class FrameCopier:
    """Cameras reuse their buffers. So do we: fresh memory would cost a page fault every 4 KiB."""

    def __init__(self) -> None:
        self._spare: list[Frames] = []

    def copy(self, images: Mapping[str, Any]) -> Frames:
        spare, copies = self._spare.pop() if self._spare else {}, {}
        for name, image in images.items():
            frame, into = as_frame_array(image, name), spare.get(name)
            if into is None or (into.shape, into.dtype) != (frame.shape, frame.dtype):
                into = np.empty_like(frame)
            np.copyto(into, frame)
            copies[name] = into
        return copies

    def give_back(self, frames: Frames) -> None:
        """From any thread, once nothing reads them."""
        self._spare.append(frames)


class CameraSet:
    """A robot that moves must not lose a view in silence, on this connection or the next."""

    def __init__(self, absent: Collection[str]) -> None:
        self._absent = set(absent)
        self._seen: set[str] = set()

    def expected(self, description: Description) -> list[str]:
        return [
            camera.key
            for camera in description.cameras
            if camera.use == "required"
            or camera.key in self._seen
            or (camera.use == "optional" and self._absent.isdisjoint(camera.names))
        ]

    def check(self, description: Description, images: Mapping[str, Any]) -> None:
        check_names(images)
        keys = {name: camera.key for camera in description.cameras for name in camera.names}
        expected = self.expected(description)
        if unknown := sorted({*images, *self._absent} - keys.keys()):
            raise InvalidObservation(f"unknown cameras {unknown}; this checkpoint has {expected}")
        sent = {keys[name] for name in images}
        if missing := [key for key in expected if key not in sent]:
            raise InvalidObservation(
                f"the cameras {missing} are missing from {list(images)}. If this robot never has "
                "one of them, name it in Controller(absent_cameras=[...])"
            )
        self._seen |= sent - {c.key for c in description.cameras if c.use == "ignored"}
