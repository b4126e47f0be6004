"""The tokens that a policy reads: the task, and for π0.5 and π0-FAST the binned state."""

from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pi0_model.errors import PromptError
from pi0_model.recipe import Recipe
from pi0_model.transforms.tokenizer import Tokenizer

MAX_PROMPT_BYTES = 16_384
_BIN_EDGES = np.linspace(-1, 1, 257)[:-1]


class Prompts:
    def __init__(self, recipe: Recipe, tokenizer: Tokenizer) -> None:
        self._recipe, self._vocabulary = recipe, tokenizer.vocabulary
        self._encode = lru_cache(256)(tokenizer.encode)  # a robot repeats its prompt

    def tokenize(self, prompt: str, state: NDArray[Any]) -> NDArray[np.int64]:
        """`state` is normalised."""
        recipe = self._recipe
        if (size := len(prompt.encode())) > MAX_PROMPT_BYTES:
            raise PromptError(f"the prompt has {size} bytes; the limit is {MAX_PROMPT_BYTES}")
        if not prompt.strip() and recipe.default_prompt is not None:
            prompt = recipe.default_prompt
        tokens = self._whole(prompt, state)
        if len(tokens) > recipe.max_prompt_tokens and not recipe.truncate_prompt:
            counted = "prompt and state take" if recipe.prompt_has_state else "the prompt takes"
            raise PromptError(
                f"{counted} {len(tokens)} tokens; the limit is {recipe.max_prompt_tokens}. Shorten "
                'the prompt, or serve with the recipe {"truncate_prompt": true} to cut off the end'
            )
        if max(tokens) >= self._vocabulary:
            raise PromptError("the prompt holds an added token that the model never had")
        second_bos = tokens[: recipe.longest_text - recipe.max_prompt_tokens]
        return np.array(tokens[: recipe.max_prompt_tokens] + second_bos, np.int64)

    def _whole(self, prompt: str, state: NDArray[Any]) -> list[int]:
        recipe = self._recipe
        is_openpi, is_fast = recipe.prompt_style == "openpi", recipe.policy == "pi0_fast"
        if recipe.policy == "pi0" and not is_openpi:
            return self._encode(prompt if prompt.endswith("\n") else prompt + "\n")
        task = prompt.strip().replace("_", " ")
        task = task.lower() if is_fast and is_openpi else task.replace("\n", " ")
        if not recipe.prompt_has_state:
            return self._encode(task) + self._encode("\n")[1:]
        # openpi's transforms pad before normalising, where a range of nothing maps to -1.
        filler = -1 if is_openpi and recipe.state_normalization == "quantiles" else 0
        padding = [filler] * (recipe.prompt_state_width - len(state))
        bins = np.digitize(np.append(state, padding), _BIN_EDGES) - 1
        text = f"Task: {task}, State: {' '.join(map(str, bins.tolist()))};\n"
        return self._encode(text if is_fast else text + "Action: ")
