"""The robot's own bounds on its actions. A breach raises; nothing is clamped."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from pi0_client.control.continuity import Floats
from pi0_client.control.positions import position_joints
from pi0_client.errors import UnsafeAction
from pi0_client.wire.names import Joints, in_order
from pi0_client.wire.replies import Description
from pi0_client.wire.requests import read_state


class Guards:
    def __init__(self, limits: tuple[Joints, Joints] | None, max_step: Joints | None):
        self._is_on = limits is not None or max_step is not None
        if limits is not None and (len(limits) != 2 or isinstance(limits, Mapping)):
            raise ValueError("limits must be a pair: (low, high)")
        low, high = (-np.inf, np.inf) if limits is None else limits
        self._low, self._high = _Bound(low, "limits"), _Bound(high, "limits")
        self._max_step = _Bound(np.inf if max_step is None else max_step, "max_step")
        # Limits by name may differ in their order. If those cross, no action passes.
        is_named = self._low.names or self._high.names
        if np.any(self._max_step.values < 0) or (
            not is_named and np.any(self._low.values > self._high.values)
        ):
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
        low, high, max_step = self._for_each_joint(description)
        names = description.action_names or [f"joint {i}" for i in range(len(action))]
        for i in np.flatnonzero((action < low) | (action > high)):
            raise UnsafeAction(
                f"{names[i]} would go to {action[i]:.4g}, outside its limits of {low[i]:.4g} to "
                f"{high[i]:.4g}"
            )
        before = (action if self._last_action is None else self._last_action).copy()
        if from_rest:
            commanded, sensed = position_joints(description)
            before[commanded] = read_state(state)[sensed]
        for i in np.flatnonzero(~(np.abs(action - before) <= max_step)):
            raise UnsafeAction(
                f"{names[i]} would step from {before[i]:.4g} to {action[i]:.4g}, and its max_step "
                f"is {max_step[i]:.4g}"
            )
        self._last_action = action.copy()

    def safe_start(self, actions: Floats, description: Description) -> Floats:
        """The rows that `check` would pass, one after another, from the last that it passed."""
        if self._last_action is None:
            return actions
        low, high, max_step = self._for_each_joint(description)
        steps = np.abs(np.diff(actions, axis=0, prepend=self._last_action[None]))
        is_safe = ((low <= actions) & (actions <= high) & (steps <= max_step)).all(axis=1)
        return actions if is_safe.all() else actions[: is_safe.argmin()]

    def _for_each_joint(self, description: Description) -> list[Floats]:
        return [b.for_each_joint(description) for b in (self._low, self._high, self._max_step)]


class _Bound:
    def __init__(self, values: Joints, option: str) -> None:
        self._option = option
        self.names = tuple(values) if isinstance(values, Mapping) else None
        self.values = np.array(
            list(values.values()) if isinstance(values, Mapping) else values, np.float32
        )
        if self.values.ndim > 1 or np.isnan(self.values).any():
            raise ValueError(f"{option} takes a number, or one for each joint")

    def for_each_joint(self, description: Description) -> Floats:
        if self.names is not None:
            named = dict(zip(self.names, self.values, strict=True))
            return np.array(in_order(named, description.action_names, self._option))
        if self.values.ndim and len(self.values) != description.action_dim:
            raise UnsafeAction(
                f"limits and max_step need one value, or one for each of the "
                f"{description.action_dim} in an action, not {len(self.values)}"
            )
        return np.broadcast_to(self.values, description.action_dim)
