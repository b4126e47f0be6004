"""From a checkpoint's name to a recipe, a tokenizer and weights that are known to fit."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from pathlib import Path

import torch

from pi0_model.checkpoint import lerobot, saved
from pi0_model.checkpoint.draft import Draft
from pi0_model.checkpoint.layout import StoredTensor, infer_sizes
from pi0_model.checkpoint.safetensors_file import read_weights
from pi0_model.checkpoint.sources import find_checkpoint, find_tokenizer
from pi0_model.checkpoint.weights import build_model
from pi0_model.errors import SetupError
from pi0_model.network.model import Pi0
from pi0_model.network.sizes import ModelSizes
from pi0_model.recipe import Recipe, RtcMode
from pi0_model.tokenizer import Tokenizer, load_tokenizer


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    recipe: Recipe
    origins: dict[str, str]  # where each field of the recipe came from
    sizes: ModelSizes
    tensors: Mapping[str, StoredTensor]  # not read yet
    tokenizer: Tokenizer

    def load_model(self, device: torch.device, dtype: torch.dtype) -> tuple[Pi0, str]:
        """Return the model, and a fingerprint of the weights and recipe."""
        model, digest = build_model(self.sizes, self.tensors, device, dtype)
        # Defaults are left out, so that a release that adds a field keeps the fingerprints.
        defaults = {field.name: field.default for field in fields(Recipe)}
        chosen = {
            k: v for k, v in asdict(self.recipe).items() if getattr(self.recipe, k) != defaults[k]
        }
        digest += json.dumps(chosen, sort_keys=True).encode()
        return model, hashlib.sha256(digest).hexdigest()[:16]


def open_checkpoint(
    source: str,
    *,
    tokenizer: str | None = None,
    recipe_file: Path | None = None,
    num_steps: int | None = None,
    rtc_mode: RtcMode | None = None,
) -> Checkpoint:
    folder = find_checkpoint(source)
    draft = Draft()
    if (folder / "recipe.json").exists():
        draft.override_from(folder / "recipe.json")
    if recipe_file is not None:
        draft.override_from(recipe_file.expanduser())
    if num_steps is not None:
        draft.override("num_steps", num_steps, "--num-steps")
    if rtc_mode is not None:
        draft.override("rtc_mode", rtc_mode, "--rtc")
    ours = (folder / saved.WEIGHTS).exists()
    tokenizer_name = None if ours else lerobot.read_recipe(folder, draft)
    recipe = draft.finish()

    tensors = read_weights(folder / (saved.WEIGHTS if ours else "model.safetensors"), recipe.policy)
    sizes = infer_sizes(recipe.policy, tensors, recipe.vision_heads, pruned=ours)
    _check_recipe_fits(recipe, sizes)

    text = load_tokenizer(find_tokenizer(tokenizer, folder, tokenizer_name))
    if text.vocabulary != sizes.vocabulary:
        raise SetupError(
            f"the tokenizer {text.path} has a vocabulary of {text.vocabulary}, but the checkpoint "
            f"embeds {sizes.vocabulary} tokens; pass the one that it trained with as --tokenizer"
        )
    return Checkpoint(folder, recipe, draft.origins, sizes, tensors, text)


def _check_recipe_fits(recipe: Recipe, sizes: ModelSizes) -> None:
    if (recipe.image_size // sizes.vision.patch) ** 2 != sizes.vision.tokens:
        raise SetupError(
            f"image_size (image_resolution) is {recipe.image_size}, but the weights have "
            f"{sizes.vision.tokens} positions for patches of {sizes.vision.patch} pixels"
        )
    if recipe.action_dim > sizes.action_width:
        raise SetupError(
            f"action_dim is {recipe.action_dim}; the weights give {sizes.action_width}"
        )
    if recipe.policy == "pi0" and recipe.state_dim > sizes.state_width:
        raise SetupError(f"state_dim is {recipe.state_dim}; the weights take {sizes.state_width}")
