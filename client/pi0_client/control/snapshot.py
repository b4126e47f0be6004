"""Taking frames out of the robot's hands, on its control thread, as cheaply as can be."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pi0_client.frames import as_frame_array

Frames = dict[str, NDArray[Any]]

_SAMPLED_ROWS = 16  # a live camera differs in nearly every row, so a few settle it


class _Copy(NamedTuple):
    memory: bytearray
    frame: NDArray[Any]  # a view of it


class FrameCopier:
    """Cameras reuse their buffers. So do we: fresh memory would cost a page fault every 4 KiB.

    It copies and compares plain bytes where it can. numpy lets other threads run during each large
    operation, and the control thread would then wait for its turn, for up to 5 ms each time.
    """

    def __init__(self) -> None:
        self._latest: dict[str, _Copy] = {}
        self._lent: Frames | None = None

    def copy(self, images: Mapping[str, Any]) -> tuple[Frames, dict[str, bool]]:
        """Return the copies, and whether each has changed, if it can be compared with its last."""
        copies, has_changed = {}, {}
        for name, image in images.items():
            frame, last = as_frame_array(image, name), self._latest.get(name)
            if last and (last.frame.shape, last.frame.dtype) != (frame.shape, frame.dtype):
                last = None
            if last:
                has_changed[name] = not _holds(last, frame)
            copies[name] = last if last and self._lent is None else _make_room_for(frame)
            _fill(copies[name], frame)
        self._latest, self._lent = copies, {name: copy.frame for name, copy in copies.items()}
        return self._lent, has_changed

    def give_back(self, frames: Frames) -> None:
        """Nothing reads these any more."""
        if frames is self._lent:
            self._lent = None


def _make_room_for(frame: NDArray[Any]) -> _Copy:
    """With its axes in the same order in memory, which is the quickest to copy."""
    memory, strides = bytearray(frame.nbytes), np.empty_like(frame).strides
    return _Copy(memory, np.ndarray(frame.shape, frame.dtype, memory, strides=strides))


def _plain_bytes(frame: NDArray[Any], copy: _Copy) -> memoryview | None:
    """None unless the frame lies in memory just as the copy does."""
    return frame.ravel("K").view(np.uint8).data if frame.strides == copy.frame.strides else None


def _holds(copy: _Copy, frame: NDArray[Any]) -> bool:
    if (plain := _plain_bytes(frame, copy)) is not None:
        return copy.memory == plain  # it stops at the first difference
    sample = np.s_[::_SAMPLED_ROWS]
    return np.array_equal(frame[sample], copy.frame[sample]) and np.array_equal(frame, copy.frame)


def _fill(copy: _Copy, frame: NDArray[Any]) -> None:
    if (plain := _plain_bytes(frame, copy)) is not None:
        memoryview(copy.memory)[:] = plain
    else:
        np.copyto(copy.frame, frame)
