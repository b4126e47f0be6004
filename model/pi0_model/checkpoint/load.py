"""From a checkpoint's name to a recipe, a tokenizer and weights that are known to fit."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch

from pi0_model.checkpoint import saved
from pi0_model.checkpoint.fingerprint import fingerprint
from pi0_model.checkpoint.layout import infer_sizes
from pi0_model.checkpoint.lerobot import peft
from pi0_model.checkpoint.lerobot import reader as lerobot
from pi0_model.checkpoint.norm_stats import require_same_as_recipe
from pi0_model.checkpoint.openpi import reader as openpi
from pi0_model.checkpoint.sources import locate as sources
from pi0_model.checkpoint.sources.tokenizers import find_action_tokenizer, find_tokenizer
from pi0_model.checkpoint.stored import StoredTensor
from pi0_model.checkpoint.weights import build_model
from pi0_model.errors import SetupError
from pi0_model.network.model import Model
from pi0_model.network.sizes import ModelSizes
from pi0_model.recipe import Recipe, RtcMode
from pi0_model.recipe.draft import Draft
from pi0_model.transforms import Transforms
from pi0_model.transforms.action_tokens import ActionTokenizer, load_action_tokenizer
from pi0_model.transforms.tokenizer import Tokenizer, load_tokenizer

Trainer = Literal["pi0-serve", "openpi", "lerobot"]


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    recipe: Recipe
    origins: dict[str, str]  # where each field of the recipe came from
    sizes: ModelSizes
    tensors: Mapping[str, StoredTensor]  # not read yet
    tokenizer: Tokenizer
    action_tokenizer: ActionTokenizer | None

    def transforms(self) -> Transforms:
        return Transforms(self.recipe, self.sizes, self.tokenizer, self.action_tokenizer)

    def load_model(self, device: torch.device, dtype: torch.dtype) -> tuple[Model, str]:
        """Return the model, and a fingerprint of everything that decides its actions."""
        model, digest = build_model(self.sizes, self.tensors, device, dtype)
        return model, self.fingerprint(digest)

    def fingerprint(self, weights_digest: bytes) -> str:
        tokenizers = self.tokenizer, self.action_tokenizer
        return fingerprint(weights_digest, self.sizes, self.recipe, *tokenizers)


def open_checkpoint(
    source: str | Path,
    *,
    recipe_file: str | Path | None = None,
    num_steps: int | None = None,
    rtc_mode: RtcMode | None = None,
    config: str | None = None,
    norm_stats: str | Path | None = None,
    tokenizer: str | Path | None = None,
    action_tokenizer: str | Path | None = None,
    base_checkpoint: str | Path | None = None,
    bucket_credentials: str = "anon",
) -> Checkpoint:
    """Each option is a flag of pi0-serve; see docs/checkpoints.md."""
    *above, folder = sources.locate(source, bucket_credentials)

    draft = Draft()
    given_recipe = None if recipe_file is None else Path(recipe_file).expanduser()
    for file in filter(None, (sources.find_recipe(above, folder, given_recipe), given_recipe)):
        draft.override_from(file)
    for field, value, flag in (
        ("num_steps", num_steps, "--num-steps"),
        ("rtc_mode", rtc_mode, "--rtc"),
        ("openpi_config", config, "--config"),
    ):
        if value is not None:
            draft.override(field, value, flag)

    statistics = Path(norm_stats).expanduser() if norm_stats else None
    saved_by = _saved_by(folder)
    _refuse_unused_options(folder, saved_by, draft, statistics, base_checkpoint)
    if saved_by == "openpi":
        stored = openpi.read(str(source), folder, draft, statistics)
    elif saved_by == "lerobot":
        stored = lerobot.read(folder, draft, statistics, base_checkpoint, bucket_credentials)
    else:
        stored = saved.read(folder, draft)
    recipe = stored.recipe
    if statistics and draft.gives_statistics:
        require_same_as_recipe(statistics, draft, recipe)
    sizes = infer_sizes(recipe.policy, stored.tensors, recipe.vision_heads, stored.pruned)
    _check_recipe_fits(recipe, sizes)

    text = load_tokenizer(find_tokenizer(tokenizer, folder, stored.tokenizer_name))
    if text.vocabulary != sizes.vocabulary:
        raise SetupError(
            f"the tokenizer {text.path} has a vocabulary of {text.vocabulary}, but the checkpoint "
            f"embeds {sizes.vocabulary} tokens; pass the one that it trained with as --tokenizer"
        )
    actions = None
    if recipe.policy == "pi0_fast":
        names = action_tokenizer, folder, stored.action_tokenizer_name
        actions = load_action_tokenizer(find_action_tokenizer(*names))
    return Checkpoint(folder, recipe, draft.origins, sizes, stored.tensors, text, actions)


def _saved_by(folder: Path) -> Trainer:
    if (folder / sources.SAVED_WEIGHTS).exists():
        return "pi0-serve"
    return "openpi" if openpi.wrote(folder) else "lerobot"


def _refuse_unused_options(
    folder: Path, saved_by: Trainer, draft: Draft, statistics: Path | None, base: str | Path | None
) -> None:
    """Whoever gives one expects other actions than they would get."""
    if saved_by != "openpi" and draft.get("openpi_config"):
        raise SetupError(f"--config is for openpi checkpoints; {folder} is none")
    if saved_by != "openpi" and draft.overridden("lora_scale"):
        raise SetupError(f"lora_scale is for openpi checkpoints; {folder} is none")
    if statistics and draft.get("raw_units"):
        raise SetupError(
            f"--norm-stats would not be used, since raw_units is {draft.origins['raw_units']}. "
            "Take that out to get actions in the robot's units"
        )
    if base and not peft.is_adapter(folder):
        raise SetupError(f"--base-checkpoint is for PEFT adapters; {folder} is none")


def _check_recipe_fits(recipe: Recipe, sizes: ModelSizes) -> None:
    if (recipe.image_size // sizes.vision.patch) ** 2 != sizes.vision.tokens:
        raise SetupError(
            f"image_size (image_resolution) is {recipe.image_size}, but the weights have "
            f"{sizes.vision.tokens} positions for patches of {sizes.vision.patch} pixels"
        )
    if sizes.expert and recipe.action_dim > sizes.action_width:
        raise SetupError(
            f"action_dim is {recipe.action_dim}; the weights give {sizes.action_width}"
        )
    if recipe.policy == "pi0" and recipe.selected_dim > sizes.state_width:
        raise SetupError(
            f"the state has {recipe.selected_dim} values (state_dim, or those in state_indices); "
            f"the weights take {sizes.state_width}"
        )
