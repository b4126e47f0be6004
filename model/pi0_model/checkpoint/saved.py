"""Our own checkpoints: the weights in use, a whole recipe, and the tokenizer."""

import itertools
import operator
import shutil
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file

from pi0_model.checkpoint.layout import parts_by_parameter
from pi0_model.checkpoint.safetensors_file import list_tensors
from pi0_model.checkpoint.sources.locate import SAVED_WEIGHTS
from pi0_model.checkpoint.stored import StoredPolicy
from pi0_model.errors import SetupError
from pi0_model.network.model import Pi0
from pi0_model.recipe import Recipe
from pi0_model.recipe.draft import Draft, recipe_json
from pi0_model.transforms.tokenizer import Tokenizer


def read(folder: Path, draft: Draft) -> StoredPolicy:
    if not (folder / "recipe.json").exists():
        raise SetupError(f"{folder / 'recipe.json'} is missing; copy the whole checkpoint folder")
    tensors = {tensor.name: tensor for tensor in list_tensors(folder / SAVED_WEIGHTS)}
    return StoredPolicy(draft.finish(), tensors, tokenizer_name="tokenizer.json", pruned=True)


@torch.no_grad()
def save_checkpoint(
    folder: str | Path,
    model: Pi0,
    recipe: Recipe,
    tokenizer: Tokenizer,
    dtype: torch.dtype = torch.float32,
) -> None:
    """The folder appears whole or not at all. LoRA updates are merged."""
    folder = Path(folder).expanduser().resolve()
    if _is_taken(folder):  # the training must not be lost, nor the old weights served unawares
        others = (folder.with_name(f"{folder.name}-{n}") for n in itertools.count(2))
        free = next(itertools.filterfalse(_is_taken, others))
        save_checkpoint(free, model, recipe, tokenizer, dtype)
        raise SetupError(f"{folder} is not empty, so the checkpoint was saved as {free} instead")
    tensors, head = {}, model.sizes.language.head_dim
    for parameter, parts in parts_by_parameter(model.sizes).items():
        stacked = operator.attrgetter(parameter)(model)
        rows = [len(stacked) // len(parts)] * len(parts)
        if parts[0].sizes.startswith("queries"):
            rows = [len(stacked) - 2 * head, head, head]
        for part, values in zip(parts, stacked.split(rows), strict=True):
            tensors[part.name] = values.to("cpu", dtype, copy=True)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        partial = Path(scratch) / "checkpoint"
        partial.mkdir()
        save_file(tensors, partial / SAVED_WEIGHTS)
        (partial / "recipe.json").write_text(recipe_json(recipe) + "\n")
        # safetensors writes files that only their owner can read.
        shutil.copymode(partial / "recipe.json", partial / SAVED_WEIGHTS)
        suffix = ".json" if tokenizer.path.suffix == ".json" else ".model"
        (partial / f"tokenizer{suffix}").write_bytes(tokenizer.content)
        partial.replace(folder)


def _is_taken(path: Path) -> bool:
    return path.exists() and (path.is_file() or any(path.iterdir()))
