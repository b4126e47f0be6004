"""Taking frames out of the robot's hands, on its control thread, as cheaply as can be."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pi0_client.frames import as_frame_array

Frames = dict[str, NDArray[Any]]

_SAMPLED_ROWS = 16  # a live camera differs in nearly every row, so a few settle it


class FrameCopier:
    """Cameras reuse their buffers. So do we: fresh memory would cost a page fault every 4 KiB."""

    def __init__(self) -> None:
        self._latest: Frames = {}
        self._is_lent = False

    def copy(self, images: Mapping[str, Any]) -> tuple[Frames, dict[str, bool]]:
        """Return the copies, and whether each has changed, if it can be compared with its last."""
        copies, has_changed = {}, {}
        for name, image in images.items():
            frame, into = as_frame_array(image, name), self._latest.get(name)
            if into is None or (into.shape, into.dtype) != (frame.shape, frame.dtype):
                into = np.empty_like(frame)
            else:
                has_changed[name] = not _are_equal(frame, into)
            copies[name] = np.empty_like(frame) if self._is_lent else into
            np.copyto(copies[name], frame)
        self._latest, self._is_lent = copies, True
        return copies, has_changed

    def give_back(self, frames: Frames) -> None:
        """Nothing reads these any more."""
        self._is_lent &= frames is not self._latest


def _are_equal(frame: NDArray[Any], other: NDArray[Any]) -> bool:
    sample = np.s_[::_SAMPLED_ROWS] if frame.ndim else ()
    return np.array_equal(frame[sample], other[sample]) and np.array_equal(frame, other)
