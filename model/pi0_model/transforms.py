"""What the recipe does around the network: observation in, robot actions out.

This is the request path, so it is numpy: small torch operations stall in the intra-op pool.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pi0_model.cameras import CameraSlots
from pi0_model.errors import InferenceError, ObservationError
from pi0_model.network.sizes import ModelSizes
from pi0_model.normalization import Floats, Normalizer, constant_dimensions
from pi0_model.recipe import Recipe
from pi0_model.rtc import Guide, make_guide, step_weights
from pi0_model.tokenizer import Tokenizer

MAX_PROMPT_BYTES = 16_384
# Far larger values overflow inside the network's norms, which then give a quiet zero.
_STATE_LIMIT, _NOISE_LIMIT = 1e12, 1e3
_BIN_EDGES = np.linspace(-1, 1, 257)[:-1]


@dataclass(frozen=True)
class Image:
    """A resized frame [height, width, 3] in 0..255, and the square that it is centred on."""

    pixels: NDArray[Any]
    side: int
    border: float  # on the model's scale

    @property
    def canvas_shape(self) -> tuple[int, int, int]:
        return self.side, self.side, 3

    def paint(self, canvas: Floats) -> None:
        height, width, _ = self.pixels.shape
        if (height, width) != (self.side, self.side):
            canvas.fill((self.border + 1) * 127.5)
        top, left = (self.side - height) // 2, (self.side - width) // 2
        canvas[top : top + height, left : left + width] = self.pixels


@dataclass(frozen=True)
class ModelInput:
    images: tuple[Image, ...]  # the cameras that are present, in model order
    tokens: NDArray[np.int64]
    state: Floats  # [state width], normalised and padded
    noise: Floats  # [horizon, action width]
    robot_state: Floats  # as it was sent: the anchor of relative actions
    guide: Guide | None = None

    def counts(self, tokens_per_image: int) -> tuple[int, int]:
        """The prefix's image tokens, and all of its tokens."""
        image_tokens = len(self.images) * tokens_per_image
        return image_tokens, image_tokens + len(self.tokens)


class Transforms:
    def __init__(self, recipe: Recipe, sizes: ModelSizes, tokenizer: Tokenizer) -> None:
        self.recipe = recipe
        self.cameras = CameraSlots(recipe.cameras)
        self.noise_shape = (recipe.action_horizon, sizes.action_width)
        self.sizes = sizes
        self._encode = lru_cache(256)(tokenizer.encode)  # a robot repeats its prompt
        self._random = np.random.default_rng()
        state_mode = "identity" if recipe.raw_units else recipe.state_normalization
        action_mode = "identity" if recipe.raw_units else recipe.action_normalization
        self._state = Normalizer(state_mode, recipe.state_statistics, recipe.normalization_eps)
        self._actions = Normalizer(action_mode, recipe.action_statistics, recipe.normalization_eps)
        pin = recipe.pin_constant_state and state_mode != "identity"
        self._pinned = constant_dimensions(recipe.state_statistics) if pin else {}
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
        normalized = self._normalize_state(state)
        state_token = np.zeros(self.sizes.state_width, np.float32)
        if recipe.policy == "pi0":
            state_token[: recipe.state_dim] = normalized
        return ModelInput(
            images=tuple(Image(frame, recipe.image_size, recipe.image_border) for frame in frames),
            tokens=self._tokenize(prompt, normalized),
            state=state_token,
            noise=self._noise(noise, seed),
            robot_state=state,
            guide=None if leftover is None else self._guide(leftover, delay, state),
        )

    def finish(self, item: ModelInput, model_actions: Floats) -> Floats:
        """Normalised, padded actions to [horizon, action_dim] in robot units."""
        with np.errstate(all="ignore"):
            actions = self._actions.to_robot(model_actions[:, : self.recipe.action_dim].copy())
            if self._relative.size:
                actions[:, self._relative] += item.robot_state[self._relative]
        if not np.isfinite(actions).all():
            raise InferenceError("the model's actions are not finite; check the state's units")
        return actions

    def training_target(self, actions: Floats, state: Floats) -> Floats:
        """The inverse of `finish`: [horizon, action_dim] in robot units, normalised and padded."""
        expected = (self.recipe.action_horizon, self.recipe.action_dim)
        if actions.shape != expected or not np.isfinite(actions).all():
            raise ObservationError(
                f"the actions must be finite and {expected}, not {actions.shape}"
            )
        target = np.zeros(self.noise_shape, np.float32)
        target[:, : expected[1]] = self._actions.to_model(self._from_anchor(actions, state))
        return target

    def _from_anchor(self, actions: Floats, state: Floats) -> Floats:
        moves = actions.copy()
        moves[:, self._relative] -= state[self._relative]
        return moves

    def _guide(self, leftover: Floats, delay: int, state: Floats) -> Guide | None:
        recipe = self.recipe
        if len(leftover) > recipe.action_horizon or leftover.shape[1] != recipe.action_dim:
            raise ObservationError(
                f"the leftover has shape {leftover.shape}, expected at most "
                f"{recipe.action_horizon} rows of {recipe.action_dim}"
            )
        if not np.abs(leftover).max(initial=0) < _STATE_LIMIT:
            raise ObservationError(f"the leftover is not finite, or past {_STATE_LIMIT:g}")
        if recipe.rtc_mode == "off":
            return None
        target = self._actions.undo_to_robot(self._from_anchor(leftover, state))
        target = target.clip(-_NOISE_LIMIT, _NOISE_LIMIT)
        if recipe.rtc_mode == "trained":
            weights = np.ones(min(delay, len(target), recipe.rtc_training_max_delay), np.float32)
        else:
            end = min(len(target), recipe.rtc_execution_horizon or len(target))
            weights = step_weights(recipe.rtc_schedule, delay, end)
        return make_guide(target, weights, *self.noise_shape)

    def _normalize_state(self, state: Floats) -> Floats:
        if state.shape != (self.recipe.state_dim,):
            raise ObservationError(
                f"the state has {state.size} values, expected {self.recipe.state_dim}"
            )
        values = state.tolist()  # at this size, Python's loops are quicker than numpy's
        for i, value in enumerate(values):
            if not abs(value) < _STATE_LIMIT:
                raise ObservationError(
                    f"the state is not finite at index {i}, or past {_STATE_LIMIT:g}: {value}"
                )
        for i, value in self._pinned.items():
            values[i] = value
        return self._state.to_model(np.array(values, np.float32))

    def _tokenize(self, prompt: str, state: Floats) -> NDArray[np.int64]:
        recipe = self.recipe
        if (size := len(prompt.encode())) > MAX_PROMPT_BYTES:
            raise ObservationError(f"the prompt has {size} bytes; the limit is {MAX_PROMPT_BYTES}")
        if recipe.policy == "pi0":
            text = prompt if prompt.endswith("\n") else prompt + "\n"
        else:
            padding = max(recipe.prompt_state_width - len(state), 0)
            bins = np.digitize(np.append(state, np.zeros(padding)), _BIN_EDGES) - 1
            task = prompt.strip().replace("_", " ").replace("\n", " ")
            text = f"Task: {task}, State: {' '.join(map(str, bins.tolist()))};\nAction: "
        tokens = self._encode(text)
        if len(tokens) > recipe.max_prompt_tokens and not recipe.truncate_prompt:
            counted = "the prompt takes" if recipe.policy == "pi0" else "prompt and state take"
            raise ObservationError(
                f"{counted} {len(tokens)} tokens; the limit is {recipe.max_prompt_tokens}. Shorten "
                'the prompt, or serve with the recipe {"truncate_prompt": true} to cut off the end'
            )
        if max(tokens) >= self.sizes.vocabulary:
            raise ObservationError("the prompt holds an added token that the model never had")
        return np.array(tokens[: recipe.max_prompt_tokens], np.int64)

    def _noise(self, noise: Floats | None, seed: int | None) -> Floats:
        if noise is None:
            random = self._random if seed is None else np.random.default_rng(seed)
            return random.standard_normal(self.noise_shape, np.float32)
        if noise.shape != self.noise_shape:
            raise ObservationError(
                f"the noise has shape {noise.shape}, expected {self.noise_shape}"
            )
        if not np.abs(noise).max() < _NOISE_LIMIT:
            raise ObservationError(f"the noise is not finite, or past {_NOISE_LIMIT:g}")
        return noise
