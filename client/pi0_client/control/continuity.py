"""Whether a robot has moved, and whether a chunk continues its motion, in any robot's units."""

import numpy as np
from numpy.typing import NDArray

from pi0_client.wire.replies import Description, Ranges

Floats = NDArray[np.float32]

_STILL = 0.02  # of a joint's range
_RANGES_PER_SECOND = 0.75  # a speed that is never a jump, even for a joint that was at rest
_JUMP, _LURCH = 1.5, 2.0  # times a usual step
_RAW_RANGE = 2.0  # with no statistics, values are in the model's own -1..1
_UNBOUNDED = 1e12  # the range of a state entry that the policy does not read


class Continuity:
    def __init__(self, description: Description, hz: float) -> None:
        self._still = _STILL * _widths(description.state_ranges)
        self._small_step = _RANGES_PER_SECOND / hz * _widths(description.action_ranges)

    def has_moved(self, earlier_state: Floats, state: Floats) -> bool:
        return state.shape != earlier_state.shape or not np.all(
            np.abs(state - earlier_state) <= self._still
        )

    def is_jump(self, action: Floats, running: Floats, row: int, was_steered: bool) -> bool:
        """Whether `action` is too far from the last one to take the place of `running[row]`."""
        last, planned = running[row - 1], running[min(row, len(running) - 1)]
        usual = np.maximum(_usual_step(running), np.abs(planned - last))
        allowed = np.maximum(_JUMP * usual, self._small_step) * (_JUMP if was_steered else 1)
        return bool(np.any(np.abs(action - last) > allowed))

    def lurches_at(self, row: int, chunk: Floats, running: Floats) -> bool:
        """Whether the step to `chunk[row]` is far longer than those of both chunks."""
        usual = np.maximum(_usual_step(chunk), _usual_step(running))
        allowed = _LURCH * np.maximum(usual, self._small_step)
        return bool(np.any(np.abs(chunk[row] - chunk[row - 1]) > allowed))


def _usual_step(chunk: Floats) -> Floats:
    """For each joint, a long step, but not the longest: one snap must not excuse another."""
    steps = np.sort(np.abs(np.diff(chunk, axis=0)), axis=0)
    usual: Floats = steps[(len(steps) - 1) * 9 // 10]
    return usual


def _widths(ranges: Ranges | None) -> NDArray[np.float64]:
    if ranges is None:
        return np.array(_RAW_RANGE)
    widths = np.subtract(ranges.high, ranges.low)
    # The range of a joint that barely moved in training is smaller than its sensor's noise.
    known = widths[(widths > 0) & (widths < _UNBOUNDED)]
    usual = np.median(known) if known.size else _RAW_RANGE
    return np.where(widths < usual / 10, usual, widths)
