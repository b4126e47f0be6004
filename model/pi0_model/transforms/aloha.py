"""Between an ALOHA's own units and those that Physical Intelligence's base models were taught in.

A row is six joints and a gripper, for each of two arms.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

_FLIPPED, _GRIPPERS = [1, 2, 8, 9], [6, 13]
_FINGER_CLOSED, _FINGER_OPEN, _HORN, _LINK = 0.01844, 0.05800, 0.022, 0.036  # metres
_JOINT_CLOSED, _JOINT_OPEN = -0.6213, 1.4910  # radians


@dataclass(frozen=True)
class Aloha:
    """The gripper is sensed as a finger's position, but commanded as an angle: two rules."""

    zero: float  # the angle at which the model's gripper value is 0
    sensed_span: float
    commanded_span: float

    def state_to_model(self, state: NDArray[Any]) -> NDArray[Any]:
        state = _flipped(state)
        finger = _FINGER_CLOSED + state[_GRIPPERS] * (_FINGER_OPEN - _FINGER_CLOSED)
        with np.errstate(divide="ignore"):
            sine = (_HORN**2 + finger**2 - _LINK**2) / (2 * _HORN * finger)
        state[_GRIPPERS] = (np.arcsin(sine.clip(-1, 1)) - self.zero) / self.sensed_span
        return state

    def state_to_robot(self, state: NDArray[Any]) -> NDArray[Any]:
        state = _flipped(state)
        along = _HORN * np.sin(state[..., _GRIPPERS] * self.sensed_span + self.zero)
        finger = along + np.sqrt(along**2 - _HORN**2 + _LINK**2)
        state[..., _GRIPPERS] = (finger - _FINGER_CLOSED) / (_FINGER_OPEN - _FINGER_CLOSED)
        return state

    def actions_to_robot(self, actions: NDArray[Any]) -> NDArray[Any]:
        actions = _flipped(actions)
        angles = actions[:, _GRIPPERS] * self.commanded_span + self.zero
        actions[:, _GRIPPERS] = (angles - _JOINT_CLOSED) / (_JOINT_OPEN - _JOINT_CLOSED)
        return actions

    def actions_to_model(self, actions: NDArray[Any]) -> NDArray[Any]:
        actions = _flipped(actions)
        angles = actions[:, _GRIPPERS] * (_JOINT_OPEN - _JOINT_CLOSED) + _JOINT_CLOSED
        actions[:, _GRIPPERS] = (angles - self.zero) / self.commanded_span
        return actions


CONVERSIONS = {
    "aloha": Aloha(zero=0.5476, sensed_span=1.6296 - 0.5476, commanded_span=1.0),
    "aloha_before_july_2025": Aloha(zero=0.4, sensed_span=1.1, commanded_span=1.1),
}


def _flipped(values: NDArray[Any]) -> NDArray[Any]:
    flipped = values.astype(np.float64)
    flipped[..., _FLIPPED] *= -1
    return flipped
