"""Refusing observations and actions that are well formed, but cannot be right."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pi0_model.errors import CameraError, InferenceError, PromptError, StateError
from pi0_model.recipe import Recipe
from pi0_model.transforms import aloha
from pi0_model.transforms.normalization import constant_dimensions
from pi0_model.transforms.ranges import TrainingRange, Values

# Far larger values overflow inside the network's norms, which then give a quiet zero.
STATE_LIMIT = 1e12
_MOST_NAMED = 8  # joints in one message


class Plausibility:
    """The statistics describe states after selection and conversion, and actions before it."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._conversion = aloha.CONVERSIONS.get(recipe.robot_conversion)
        self._states, self._actions = (
            None if recipe.raw_units else TrainingRange.of(statistics)
            for statistics in (recipe.state_statistics, recipe.action_statistics)
        )
        self._selected = list(recipe.state_indices or range(recipe.state_dim))
        # The model is shown a pinned joint's training value, whatever the robot sends.
        self._reaches_model = np.ones(recipe.selected_dim, bool)
        if recipe.pin_constant_state:
            self._reaches_model[list(constant_dimensions(recipe.state_statistics))] = False

    def state_ranges(self) -> Values | None:
        """[2, state_dim] in the robot's units: the lows, then the highs."""
        if self._states is None or not self._recipe.reads_state:
            return None
        ends = np.stack([self._states.low, self._states.high])
        if self._conversion:
            ends = np.sort(self._conversion.state_to_robot(ends), 0)
        # An entry that is not selected may have any value.
        as_sent = np.outer((-STATE_LIMIT, STATE_LIMIT), np.ones(self._recipe.state_dim))
        as_sent[:, self._selected] = ends
        return as_sent

    def action_ranges(self) -> Values | None:
        """Likewise. A relative action is a target for its joint, so it has that joint's range."""
        relative = np.flatnonzero(self._recipe.relative_actions)
        if self._actions is None or (relative.size and self._states is None):
            return None
        ends = np.stack([self._actions.low, self._actions.high])
        if self._states is not None:
            ends[:, relative] = self._states.low[relative], self._states.high[relative]
        return np.sort(self._conversion.actions_to_robot(ends), 0) if self._conversion else ends

    def check_cameras(self, keys: Collection[str]) -> None:
        if untrained := [c.key for c in self._recipe.cameras if c.use == "empty" and c.key in keys]:
            raise CameraError(
                f"the checkpoint trained without the cameras {untrained}, and even black frames "
                'would change its actions. Leave them out, or give them "use": "ignored" in the '
                "recipe's cameras"
            )

    def check_prompt(self, prompt: str) -> None:
        if not prompt.strip() and self._recipe.default_prompt is None:
            raise PromptError(
                "the prompt is empty. Send the task as it was worded in training, or give the "
                'recipe a "default_prompt"'
            )

    def check_state(self, sent: NDArray[Any], converted: NDArray[Any]) -> list[int]:
        """Return the joints that are far from the training data, if the state can be served."""
        trained = self._states
        if trained is None or not self._recipe.reads_state:
            return []
        wrong = trained.is_impossible(converted) | trained.is_radians_for_degrees(converted)
        wrong &= self._reaches_model
        if wrong.any() and not self._recipe.allow_far_state:
            joints = self._sent_indices(wrong)
            found = _compared(joints, self._recipe.state_names, sent, self.state_ranges())
            raise StateError(
                f"the state is far outside the training data: {found}. Check its units (radians, "
                "degrees or servo ticks) and the order of its joints, or serve with the recipe "
                '{"allow_far_state": true}'
            )
        return self._sent_indices(wrong | trained.is_far(converted))

    def check_actions(self, normalized: NDArray[Any], unnormalized: NDArray[Any]) -> None:
        """Both are [horizon, action_dim], and still relative where the recipe says so."""
        trained, limit = self._actions, self._recipe.max_normalized_action
        if trained is None or np.abs(normalized).max() <= limit:
            return
        wild = (np.abs(normalized) > limit) & trained.is_impossible(unnormalized)
        if wild.any():
            row, ends = wild.any(1).argmax(), np.stack([trained.low, trained.high])
            joints = np.flatnonzero(wild[row]).tolist()
            found = _compared(joints, self._recipe.action_names, unnormalized[row], ends)
            raise InferenceError(
                f"the model's actions are wildly outside the training data: {found}. The recipe's "
                f"max_normalized_action is {limit:g}"
            )

    def _sent_indices(self, chosen: NDArray[np.bool_]) -> list[int]:
        return sorted({self._selected[i] for i in np.flatnonzero(chosen).tolist()})


def _compared(joints: list[int], names: Sequence[str], values: NDArray[Any], ranges: Any) -> str:
    lines = [
        f"{repr(names[i]) if names else f'joint {i}'} is {values[i]:.4g}, but was "
        f"{ranges[0, i]:.4g} to {ranges[1, i]:.4g}"
        for i in joints[:_MOST_NAMED]
    ]
    more = len(joints) - len(lines)
    return "; ".join(lines) + (f"; and {more} more" if more else "")
