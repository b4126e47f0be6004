"""Whether a robot has moved, and whether a chunk continues its motion, in any robot's units.

Distances are shares of each joint's training range.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from pi0_client.control.positions import position_joints
from pi0_client.wire.replies import Description, Ranges

Floats = NDArray[np.float32]

_STILL_POSITION, _STILL_OTHER = 0.02, 0.1  # other entries, such as forces, are noisier
_POSITION_PER_SECOND = 0.75  # a speed that is never a jump, even for a joint that was at rest
_OTHER_STEP = 0.25  # a new velocity is no jump, and holding the robot would be a larger one
_JUMP, _LURCH = 1.5, 2.0  # times a usual step
_SWITCH_TRAVEL = 0.3  # from open to closed, where the range is six standard deviations
_NARROWEST = 1 / 30  # of the median range: a joint that barely moved still has sensor noise
_RAW_RANGE = 2.0  # the model's own -1..1
_UNBOUNDED = 1e12  # the range of a state entry that the policy does not read


class Continuity:
    def __init__(self, description: Description, hz: float) -> None:
        self._commanded, self._sensed = position_joints(description)
        self._widths = _widths(description.action_ranges, description.action_dim)
        # With no statistics, nothing tells a position from a velocity, so take the stricter.
        is_position = np.full(description.action_dim, description.action_ranges is None)
        is_position[self._commanded] = True
        self._small_step = self._widths * np.where(
            is_position, _POSITION_PER_SECOND / hz, _OTHER_STEP
        )

        shares = np.full(description.state_dim, np.inf if self._sensed else _STILL_OTHER)
        shares[self._sensed] = _STILL_POSITION
        if description.state_ranges is None:
            shares[:] = _STILL_POSITION if description.raw_units else np.inf  # in unknown units
        self._still = shares * _widths(description.state_ranges, description.state_dim)

    def has_moved(self, earlier_state: Floats, state: Floats) -> bool:
        if not earlier_state.shape == state.shape == self._still.shape:
            return False  # the server refuses it, unless its policy reads no state
        return not np.all(np.abs(state - earlier_state) <= self._still)

    def has_left(self, last_action: Floats, state: Floats) -> bool:
        """Whether a robot at rest is no longer where its last action sent it."""
        if state.shape != self._still.shape:
            return False
        distance = np.abs(state[self._sensed] - last_action[self._commanded])
        return not np.all(distance <= self._still[self._sensed])

    def jumps_at(
        self, row: int, chunk: Floats, running: Floats, running_row: int, was_steered: bool
    ) -> bool:
        """Whether `chunk[row]` is too far from the last action to follow it."""
        last, planned = running[running_row - 1], running[min(running_row, len(running) - 1)]
        if self._is_small(chunk[row] - last):
            return False
        usual = np.maximum(_usual_step(running), np.abs(planned - last))
        allowed = np.maximum(_JUMP * usual, self._small_step) * (_JUMP if was_steered else 1)
        return self._exceeds(chunk[row] - last, allowed, chunk, running)

    def lurches_at(self, row: int, chunk: Floats, running: Floats) -> bool:
        """Whether the step to `chunk[row]` is far longer than those of both chunks."""
        if self._is_small(chunk[row] - chunk[row - 1]):
            return False
        usual = np.maximum(_usual_step(chunk), _usual_step(running))
        allowed = _LURCH * np.maximum(usual, self._small_step)
        return self._exceeds(chunk[row] - chunk[row - 1], allowed, chunk, running)

    def _is_small(self, step: Floats) -> bool:
        """This settles most cases, and is far cheaper than finding the usual step."""
        return bool((np.abs(step) <= self._small_step).all())

    def _exceeds(self, step: Floats, allowed: NDArray[Any], *chunks: Floats) -> bool:
        too_long = np.abs(step) > allowed
        return bool(too_long.any() and (too_long & ~self._is_switch(np.concatenate(chunks))).any())

    def _is_switch(self, rows: Floats) -> NDArray[np.bool_]:
        """For each joint: whether it is only ever open or closed, as many grippers are."""
        low, travel = rows.min(axis=0), np.ptp(rows, axis=0)
        between = (rows > low + 0.1 * travel) & (rows < low + 0.9 * travel)
        return np.asarray((between.sum(axis=0) <= 1) & (travel >= _SWITCH_TRAVEL * self._widths))


def _usual_step(chunk: Floats) -> Floats:
    """For each joint, a long step, but not the longest: one snap must not excuse another."""
    steps = np.sort(np.abs(np.diff(chunk, axis=0)), axis=0)
    usual: Floats = steps[(len(steps) - 1) * 9 // 10]
    return usual


def _widths(ranges: Ranges | None, size: int) -> NDArray[np.float64]:
    widths = np.zeros(size) if ranges is None else np.subtract(ranges.high, ranges.low)
    known = widths[(widths > 0) & (widths < _UNBOUNDED)]
    return np.maximum(widths, _NARROWEST * np.median(known) if known.size else _RAW_RANGE)
