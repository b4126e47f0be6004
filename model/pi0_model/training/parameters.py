"""Where the parameters start, and which of them train."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import nn
from torch.nn.utils import parametrize

from pi0_model.network.model import Pi0
from pi0_model.network.sizes import ModelSizes
from pi0_model.training.low_rank import LowRankUpdate


@dataclass(frozen=True)
class Lora:
    """Low-rank updates to the attention and MLP weights. All else is frozen."""

    on: tuple[Literal["language", "expert"], ...] = ("language", "expert")
    rank: int = 16
    alpha: float = 16

    def __post_init__(self) -> None:
        if not self.on or not set(self.on) <= {"language", "expert"}:
            raise ValueError(f'on must be a tuple of "language" or "expert", not {self.on!r}')


Trained = Literal["all", "all_but_vision", "expert"] | Lora


def new_model(sizes: ModelSizes, seed: int = 0) -> Pi0:
    """Random weights, to train from scratch."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = Pi0(sizes)
        for name, weight in model.named_parameters():
            if name.endswith(("qkv.weight", "last_kv.weight", "projector.weight")):
                nn.init.normal_(weight, std=weight.shape[1] ** -0.5)
        nn.init.normal_(model.embedding, std=sizes.language.width**-0.5)
        nn.init.normal_(model.vision.positions, std=0.4)
    return model


def select_trained(model: Pi0, trained: Trained, generator: torch.Generator) -> None:
    for layer in [layer for layer in model.modules() if parametrize.is_parametrized(layer)]:
        parametrize.remove_parametrizations(layer, "weight")  # merges an earlier run's LoRA
    model.requires_grad_(not isinstance(trained, Lora))
    if isinstance(trained, Lora):
        for tower in trained.on:
            for layer in list(model.get_submodule(tower).modules()):
                if isinstance(layer, nn.Linear) and layer.bias is None:
                    update = LowRankUpdate(layer.weight, trained.rank, trained.alpha, generator)
                    parametrize.register_parametrization(layer, "weight", update)
    elif trained == "all_but_vision":
        model.vision.requires_grad_(False)
        model.vision.projector.requires_grad_(True)  # PaliGemma's, not the encoder's
    elif trained == "expert":
        for part in (model.vision, model.embedding, model.language):
            part.requires_grad_(False)
    elif trained != "all":
        raise ValueError(f"trained must be all, all_but_vision, expert or a Lora, not {trained!r}")
