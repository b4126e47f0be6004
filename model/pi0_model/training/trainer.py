"""The training loop."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch
from torch import nn

from pi0_model.network.model import Model, Pi0
from pi0_model.sampling.passes import Passes
from pi0_model.training.batches import Example, collate
from pi0_model.training.loss import draw_for, flow_loss
from pi0_model.training.parameters import Trained, select_trained
from pi0_model.transforms import Transforms


@dataclass(frozen=True, kw_only=True)
class Options:
    steps: int
    learning_rate: float = 2.5e-5
    warmup_share: float = 0.03  # of the steps; then a cosine to zero
    weight_decay: float = 0.01
    optimizer: Literal["adamw", "muon"] = "adamw"
    trained: Trained = "all"
    gradient_checkpointing: bool = False
    bfloat16: bool = False  # for matrix products; the weights stay float32
    compile: bool = False
    seed: int = 0

    def __post_init__(self) -> None:
        if self.optimizer not in ("adamw", "muon"):
            raise ValueError(f"optimizer must be adamw or muon, not {self.optimizer!r}")


def train(
    model: Model, transforms: Transforms, batches: Iterable[Sequence[Example]], options: Options
) -> Iterator[float]:
    """Change `model` in place, one step for each loss that is taken from the result."""
    if not isinstance(model, Pi0):
        raise ValueError("only pi0 and pi05 can be trained here")
    if model.embedding.dtype != torch.float32:
        raise ValueError("load the model in float32: bfloat16 weights would round updates away")
    generator = torch.Generator().manual_seed(options.seed)
    select_trained(model, options.trained, generator)
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    optimizers = _optimizers(trained, options)
    schedules = [
        torch.optim.lr_scheduler.LambdaLR(optimizer, partial(_rate_share, options))
        for optimizer in optimizers
    ]
    passes = Passes(model, transforms.recipe)
    loss_of = torch.compile(flow_loss) if options.compile else flow_loss
    for step, examples in enumerate(itertools.islice(batches, options.steps)):
        batch = collate(examples, transforms, passes.device)
        draw = draw_for(batch.actions, transforms.recipe.rtc_training_max_delay, generator)
        with torch.autocast(passes.device.type, torch.bfloat16, enabled=options.bfloat16):
            loss = loss_of(passes, batch, draw, options.gradient_checkpointing)
        model.zero_grad()
        loss.backward()
        if not nn.utils.clip_grad_norm_(trained.values(), 1.0, foreach=True).isfinite():
            raise FloatingPointError(
                f"the gradient of step {step} is not finite; it was not applied"
            )
        for optimizer, schedule in zip(optimizers, schedules, strict=True):
            optimizer.step()
            schedule.step()
        yield loss.item()


def _optimizers(trained: dict[str, nn.Parameter], options: Options) -> list[torch.optim.Optimizer]:
    """Muon takes only the blocks' matrices, at AdamW's scale so that one rate serves both."""
    rate, decay = options.learning_rate, options.weight_decay
    matrices = {
        name: parameter
        for name, parameter in trained.items()
        if options.optimizer == "muon"
        and parameter.ndim == 2
        and (".blocks." in name or "last_kv" in name)
    }
    optimizers: list[torch.optim.Optimizer] = []
    if matrices:
        optimizers.append(
            torch.optim.Muon(matrices.values(), rate, decay, adjust_lr_fn="match_rms_adamw")
        )
    if rest := [parameter for name, parameter in trained.items() if name not in matrices]:
        optimizers.append(
            torch.optim.AdamW(rest, rate, (0.9, 0.95), weight_decay=decay, fused=True)
        )
    return optimizers


def _rate_share(options: Options, step: int) -> float:
    warm_up = (step + 1) / (options.warmup_share * options.steps + 1)
    return min(warm_up, (1 + math.cos(math.pi * step / options.steps)) / 2)
