"""The robot's own bounds on its actions. A breach raises; nothing is clamped."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pi0_client.control.continuity import Floats
from pi0_client.errors import UnsafeAction
from pi0_client.wire.replies import Description
from pi0_client.wire.requests import read_state

_SAME_RANGE = 0.6  # the overlap of two ranges, as a share of both together


class Guards:
    def __init__(self, limits: tuple[ArrayLike, ArrayLike] | None, max_step: ArrayLike | None):
        self._is_on = limits is not None or max_step is not None
        if limits is not None and len(limits) != 2:
            raise ValueError("limits must be a pair: (low, high)")
        low, high = (-np.inf, np.inf) if limits is None else limits
        self._low, self._high = _bound(low, "limits"), _bound(high, "limits")
        self._max_step = _bound(np.inf if max_step is None else max_step, "max_step")
        if not (np.all(self._low <= self._high) and np.all(self._max_step >= 0)):
            raise ValueError("limits must be (low, high), and max_step must not be negative")
        self._last_action: Floats | None = None

    def forget(self) -> None:
        """A new episode starts from wherever the robot is."""
        self._last_action = None

    def check(
        self, action: Floats, state: ArrayLike, description: Description, from_rest: bool
    ) -> None:
        if not self._is_on:
            return
        for bound in (self._low, self._high, self._max_step):
            if bound.ndim and bound.shape != action.shape:
                raise UnsafeAction(
                    f"limits and max_step need one value, or one for each of the {len(action)} "
                    f"in an action, not {len(bound)}"
                )
        low, high, max_step, _ = np.broadcast_arrays(self._low, self._high, self._max_step, action)
        names = description.action_names or [f"joint {i}" for i in range(len(action))]
        for i in np.flatnonzero((action < low) | (action > high)):
            raise UnsafeAction(
                f"{names[i]} would go to {action[i]:.4g}, outside its limits of {low[i]:.4g} to "
                f"{high[i]:.4g}"
            )
        before = (action if self._last_action is None else self._last_action).copy()
        if from_rest:
            joints = _position_joints(description)
            before[joints] = read_state(state)[joints]
        for i in np.flatnonzero(~(np.abs(action - before) <= max_step)):
            raise UnsafeAction(
                f"{names[i]} would step from {before[i]:.4g} to {action[i]:.4g}, and its max_step "
                f"is {max_step[i]:.4g}"
            )
        self._last_action = action.copy()


def _bound(values: ArrayLike, name: str) -> NDArray[Any]:
    bound = np.array(values, np.float32)
    if bound.ndim > 1 or np.isnan(bound).any():
        raise ValueError(f"{name} takes a number, or one for each joint")
    return bound


def _position_joints(description: Description) -> list[int]:
    """Where an action is a target for the same entry of the state, and not, say, a velocity."""
    if description.state_names and description.action_names:
        pairs = zip(description.state_names, description.action_names, strict=False)
        if same := [i for i, (sensed, commanded) in enumerate(pairs) if sensed == commanded]:
            return same
    states, actions = description.state_ranges, description.action_ranges
    if states is None or actions is None:
        return []
    same = [
        i
        for i, (a, b, c, d) in enumerate(zip(*states, *actions, strict=False))
        if min(b, d) - max(a, c) > _SAME_RANGE * (max(b, d) - min(a, c))
    ]
    return same if 2 * len(same) > description.action_dim else []  # fewer would be chance
