"""What the recipe does around the network: observation in, robot actions out.

This is the request path, so it is numpy: small torch operations stall in the intra-op pool.
"""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pi0_model.errors import InferenceError, ObservationError, StateError
from pi0_model.network.sizes import ModelSizes
from pi0_model.recipe import Recipe
from pi0_model.transforms import aloha
from pi0_model.transforms.action_tokens import ActionTokenizer, Detokenizer
from pi0_model.transforms.cameras import CameraSlots
from pi0_model.transforms.model_input import Image, ModelInput
from pi0_model.transforms.normalization import Floats, Normalizer, pinned_state
from pi0_model.transforms.plausibility import STATE_LIMIT, Plausibility
from pi0_model.transforms.prompts import Prompts
from pi0_model.transforms.rtc import Guide, make_guide, step_weights
from pi0_model.transforms.tokenizer import Tokenizer

_NOISE_LIMIT = 1e3  # for the same reason as the state's


class Transforms:
    def __init__(
        self,
        recipe: Recipe,
        sizes: ModelSizes,
        tokenizer: Tokenizer,
        action_tokenizer: ActionTokenizer | None = None,
    ) -> None:
        self.recipe = recipe
        self.cameras = CameraSlots(recipe.cameras)
        self.noise_shape = (recipe.action_horizon, sizes.action_width)
        self.sizes = sizes
        self.plausibility = Plausibility(recipe)
        self._prompts = Prompts(recipe, tokenizer)
        self._detokenizer = action_tokenizer and Detokenizer(recipe, tokenizer, action_tokenizer)
        self._conversion = aloha.CONVERSIONS.get(recipe.robot_conversion)
        side = recipe.image_size
        self._black = Image(np.zeros((side, side, 3), np.uint8), side, recipe.image_border)
        self._random = np.random.default_rng()
        normalizes_state = recipe.model_sees_state and not recipe.raw_units
        state_mode = recipe.state_normalization if normalizes_state else "identity"
        action_mode = "identity" if recipe.raw_units else recipe.action_normalization
        arithmetic = recipe.normalization_eps, recipe.normalization_style
        self._state = Normalizer(state_mode, recipe.state_statistics, *arithmetic)
        self._actions = Normalizer(action_mode, recipe.action_statistics, *arithmetic)
        self._pinned = pinned_state(recipe)
        self._relative = np.flatnonzero(recipe.relative_actions)

    def prepare(
        self,
        frames: Sequence[NDArray[Any]],
        state: Floats,
        prompt: str,
        noise: Floats | None = None,
        seed: int | None = None,
        leftover: Floats | None = None,
        delay: int = 0,
    ) -> ModelInput:
        """`frames` are already resized, and in the order that `cameras.match` gives.

        `leftover` is what the robot has not executed yet, in robot units, and `delay` is how many
        of those steps it expects to execute before the answer comes.
        """
        recipe = self.recipe
        selected = self._select_state(state)
        anchor = self._conversion.state_to_model(selected) if self._conversion else selected
        normalized = self._normalize_state(anchor)
        images = [Image(frame, recipe.image_size, recipe.image_border) for frame in frames]
        for slot in recipe.black_slots:
            images.insert(slot, self._black)
        state_token = np.zeros(self.sizes.state_width, np.float32)
        if recipe.policy == "pi0":
            state_token[: recipe.selected_dim] = normalized
        return ModelInput(
            images=tuple(images),
            tokens=self._prompts.tokenize(prompt, normalized),
            state=state_token,
            noise=self._noise(noise, seed),
            anchor=anchor,
            guide=None if leftover is None else self._guide(leftover, delay, anchor),
            stop_token=(self._detokenizer and self._detokenizer.stop_token) or 0,
        )

    def check_plausible(
        self, cameras: Collection[str], state: Floats, prompt: str, item: ModelInput
    ) -> list[int]:
        """For serving, not training. Return the joints that are far from the training data."""
        self.plausibility.check_cameras(cameras)
        self.plausibility.check_prompt(prompt)
        return self.plausibility.check_state(state, item.anchor)

    def decode(self, output: NDArray[Any]) -> tuple[Floats, bool]:
        """An engine's output to normalised actions, and whether some of them were made up."""
        return self._detokenizer.decode(output) if self._detokenizer else (output, False)

    def finish(self, item: ModelInput, model_actions: Floats) -> Floats:
        """Normalised, padded actions to [horizon, action_dim] in robot units."""
        with np.errstate(all="ignore"):
            normalized = model_actions[:, : self.recipe.action_dim]
            actions = self._actions.to_robot(normalized.copy())
            self.plausibility.check_actions(normalized, actions)
            if self._relative.size:
                actions[:, self._relative] += item.anchor[self._relative]
            if self._conversion:
                actions = self._conversion.actions_to_robot(actions)
            actions = actions.astype(np.float32, copy=False)
        if not np.isfinite(actions).all():
            raise InferenceError("the model's actions are not finite; check the state's units")
        return actions

    def training_target(self, actions: Floats, anchor: NDArray[Any]) -> Floats:
        """The inverse of `finish`: [horizon, action_dim] in robot units, normalised and padded."""
        expected = (self.recipe.action_horizon, self.recipe.action_dim)
        if actions.shape != expected or not np.isfinite(actions).all():
            raise ObservationError(
                f"the actions must be finite and {expected}, not {actions.shape}"
            )
        target = np.zeros(self.noise_shape, np.float32)
        target[:, : expected[1]] = self._actions.to_model(self._from_anchor(actions, anchor))
        if moved := self._actions.blown_up(target[:, : expected[1]]):
            raise ObservationError(
                f"the actions move in dimensions {moved}, which are constant in the recipe's "
                "statistics, and would swamp the loss; give action_statistics that fit this data"
            )
        return target

    def _from_anchor(self, actions: Floats, anchor: NDArray[Any]) -> Floats:
        moves = self._conversion.actions_to_model(actions) if self._conversion else actions.copy()
        moves[:, self._relative] -= anchor[self._relative]
        return moves

    def _guide(self, leftover: Floats, delay: int, anchor: NDArray[Any]) -> Guide | None:
        recipe = self.recipe
        if len(leftover) > recipe.action_horizon or leftover.shape[1] != recipe.action_dim:
            raise ObservationError(
                f"the leftover has shape {leftover.shape}, expected at most "
                f"{recipe.action_horizon} rows of {recipe.action_dim}"
            )
        if not np.abs(leftover).max(initial=0) < STATE_LIMIT:
            raise ObservationError(f"the leftover is not finite, or past {STATE_LIMIT:g}")
        if recipe.rtc_mode == "off":
            return None
        target = self._actions.undo_to_robot(self._from_anchor(leftover, anchor))
        target = target.clip(-_NOISE_LIMIT, _NOISE_LIMIT)
        if recipe.rtc_mode == "trained":
            weights = np.ones(min(delay, len(target), recipe.rtc_training_max_delay), np.float32)
        else:
            end = min(len(target), recipe.rtc_execution_horizon or len(target))
            weights = step_weights(recipe.rtc_schedule, delay, end)
        return make_guide(target, weights, *self.noise_shape)

    def _select_state(self, state: Floats) -> Floats:
        if not self.recipe.reads_state:
            return np.zeros(self.recipe.selected_dim, np.float32)
        if state.shape != (self.recipe.state_dim,):
            raise StateError(f"the state has {state.size} values, expected {self.recipe.state_dim}")
        for i, value in enumerate(state.tolist()):  # at this size, quicker than numpy
            if not abs(value) < STATE_LIMIT:
                raise StateError(
                    f"the state is not finite at index {i}, or past {STATE_LIMIT:g}: {value}"
                )
        return state[list(self.recipe.state_indices)] if self.recipe.state_indices else state

    def _normalize_state(self, state: NDArray[Any]) -> NDArray[Any]:
        values = state.astype(
            np.float64 if self.recipe.normalization_style == "openpi" else np.float32
        )
        for i, value in self._pinned.items():
            values[i] = value
        return self._state.to_model(values)

    def _noise(self, noise: Floats | None, seed: int | None) -> Floats:
        if noise is None:
            random = self._random if seed is None else np.random.default_rng(seed)
            return random.standard_normal(self.noise_shape, np.float32)
        if self.recipe.policy == "pi0_fast":
            raise ObservationError("pi0_fast decodes greedily, and takes no noise")
        if noise.shape != self.noise_shape:
            raise ObservationError(
                f"the noise has shape {noise.shape}, expected {self.noise_shape}"
            )
        if not np.abs(noise).max() < _NOISE_LIMIT:
            raise ObservationError(f"the noise is not finite, or past {_NOISE_LIMIT:g}")
        return noise
