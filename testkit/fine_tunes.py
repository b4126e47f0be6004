"""Made-up fine-tunes: of any checkpoint while it is read, and as full-size adapter folders."""

import json
import re
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import save_file

from pi0_model.checkpoint.load import Checkpoint
from testkit import full_size, reference

_BACKBONE = ("vision.", "projector.", "language.")


def fine_tune(base: Checkpoint, number: int, expert_only: bool = True) -> Checkpoint:
    def scaled(read):
        return _trained(read(), number)

    trained = {
        name: replace(t, pieces=tuple(p._replace(read=partial(scaled, p.read)) for p in t.pieces))
        for name, t in base.tensors.items()
        if not (expert_only and name.startswith(_BACKBONE))
    }
    return replace(base, tensors={**base.tensors, **trained})


def write_adapter(folder: Path, number: int = 1, whole_expert: bool = False) -> Path:
    """For `full_size.write_checkpoint`'s π0: LeRobot's usual LoRA at rank 16, or a new expert."""
    shutil.copytree(reference.checkpoint("lerobot_pi0_lora"), folder, dirs_exist_ok=True)
    targets = json.loads((folder / "adapter_config.json").read_bytes())["target_modules"]
    tensors, random = {}, torch.Generator().manual_seed(number)
    for tensor in full_size.stored_tensors("pi0"):
        name = f"base_model.model.{tensor.name}"
        if whole_expert:
            if ".paligemma." not in name and ".lm_head." not in name:
                tensors[name] = _trained(tensor.pieces[0].read(), number)
        elif re.fullmatch(rf"{targets}\.weight", tensor.name):
            module, (rows, columns) = name.removesuffix(".weight"), tensor.shape
            tensors[f"{module}.lora_A.weight"] = torch.randn(16, columns, generator=random) / 100
            tensors[f"{module}.lora_B.weight"] = torch.randn(rows, 16, generator=random) / 100
    save_file(tensors, folder / "adapter_model.safetensors")
    return folder


def _trained(values: torch.Tensor, number: int) -> torch.Tensor:
    return values * (1 + number / 128)
