"""From π0-FAST's token ids to a normalised chunk: byte-level BPE, then an inverse DCT.

Only the action tokenizer's data files are read; its code is never run.
"""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import tokenizers
from numpy.typing import NDArray

from pi0_model.errors import SetupError, UndecodableError
from pi0_model.recipe import Recipe
from pi0_model.transforms.normalization import Floats
from pi0_model.transforms.tokenizer import Tokenizer
from pi0_model.typed_json import convert, read_object

UNUSED, NOT_FINITE = -1, -2  # in place of a token: after the last, and where the logits were NaN
SETTINGS_FILE = "processor_config.json"


@dataclass(frozen=True)
class ActionTokenizer:
    path: Path
    bpe: tokenizers.Tokenizer
    scale: float
    min_token: int
    content: bytes = field(repr=False)  # its tokenizer.json


def load_action_tokenizer(folder: Path) -> ActionTokenizer:
    places = (folder / "bpe_tokenizer/tokenizer.json", folder / "tokenizer.json")
    file = next(filter(Path.is_file, places), None)
    if file is None or not (folder / SETTINGS_FILE).is_file():
        raise SetupError(
            f"no action tokenizer at {folder}: expected a folder with {SETTINGS_FILE} and "
            "tokenizer.json"
        )
    settings = read_object(folder / SETTINGS_FILE)
    scale, min_token = (
        convert(settings.get(key), kind, f"{folder / SETTINGS_FILE}: {key}")
        for key, kind in (("scale", float), ("min_token", int))
    )
    if scale <= 0:
        raise SetupError(f"{folder / SETTINGS_FILE}: scale must be positive, not {scale}")
    try:
        content = file.read_bytes()
        bpe = tokenizers.Tokenizer.from_buffer(content)
    except Exception as error:  # tokenizers raises the base class
        raise SetupError(f"{file} is not a usable tokenizer: {error}") from error
    if not isinstance(bpe.decoder, tokenizers.decoders.ByteLevel):
        raise SetupError(f"{file} is not FAST's byte-level BPE")
    return ActionTokenizer(folder, bpe, scale, min_token, content)


class Detokenizer:
    """A generation reads `Action: `, the action tokens, then `|`."""

    def __init__(self, recipe: Recipe, text: Tokenizer, actions: ActionTokenizer) -> None:
        self._recipe, self._actions = recipe, actions
        self._opening, bar = text.encode("Action: ")[1:], text.encode("|")[-1]
        self._ends = {bar, text.eos, UNUSED}
        self.stop_token = text.eos if recipe.prompt_style == "openpi" else bar
        self._top = text.vocabulary - 1 - recipe.fast_skip_tokens  # action ids count down from it
        self._pieces = actions.bpe.get_vocab_size()
        steps = np.arange(horizon := recipe.action_horizon)
        weights = np.sqrt(np.where(steps == 0, 1, 2) / horizon)
        self._inverse_dct = weights * np.cos(np.pi * np.outer(steps + 0.5, steps) / horizon)

    def decode(self, generated: NDArray[np.int64]) -> tuple[Floats, bool]:
        """Return [horizon, action_dim], and whether missing coefficients were taken as zero."""
        recipe, tokenizer = self._recipe, self._actions
        text = tokenizer.bpe.decode(self._action_ids(generated.tolist()), False)
        coefficients = np.zeros((recipe.action_horizon, recipe.action_dim))
        if recipe.truncate_long_chunks:
            text = text[: coefficients.size]
        if "\ufffd" in text:
            raise UndecodableError("they hold a broken character")
        is_short = len(text) < coefficients.size
        if len(text) != coefficients.size and not (
            text and is_short and recipe.zero_fill_short_chunks
        ):
            option = "zero_fill_short_chunks" if is_short else "truncate_long_chunks"
            raise UndecodableError(
                f"they give {len(text)} coefficients, where {recipe.action_horizon} steps of "
                f"{recipe.action_dim} take {coefficients.size}"
                + (f'. The recipe {{"{option}": true}} serves them as LeRobot does' if text else "")
            )
        coefficients.flat[: len(text)] = [
            ord(character) + tokenizer.min_token for character in text
        ]
        chunk = self._inverse_dct @ coefficients / tokenizer.scale
        if (largest := np.abs(chunk).max()) > recipe.max_normalized_action:
            raise UndecodableError(
                f"they give a normalised action of {largest:.3g}, and max_normalized_action is "
                f"{recipe.max_normalized_action:g}"
            )
        return chunk.astype(np.float32), is_short

    def _action_ids(self, ids: list[int]) -> list[int]:
        ids = ids[: next((i for i, token in enumerate(ids) if token in self._ends), None)]
        if NOT_FINITE in ids:
            raise UndecodableError("its logits were not finite")
        if ids[: len(self._opening)] == self._opening:
            ids = ids[len(self._opening) :]
        elif self._recipe.require_action_prefix:
            raise UndecodableError("they do not start with 'Action: '")
        if stray := [token for token in ids if not 0 <= self._top - token < self._pieces]:
            raise UndecodableError(f"token {stray[0]} is no action token")
        return [self._top - token for token in ids]
