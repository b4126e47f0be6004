"""LoRA: a matrix plus the product of two thin ones.

A layer's `weight` is their sum, which is what gets saved and served. Training keeps them apart,
since the sum would need a full-size copy and a full-size gradient in every step.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import parametrize

from pi0_model.network import ops
from pi0_model.network.gemma import Block, Span


class LowRankUpdate(nn.Module):
    def __init__(self, weight: Tensor, rank: int, alpha: float, generator: torch.Generator) -> None:
        super().__init__()
        rows, columns = weight.shape
        down = torch.randn(rank, columns, generator=generator) / math.sqrt(columns)
        self.down = nn.Parameter(down.to(weight))
        self.up = nn.Parameter(weight.new_zeros(rows, rank))
        self.scale = alpha / rank

    def forward(self, weight: Tensor) -> Tensor:
        with torch.autocast(weight.device.type, enabled=False):
            return torch.addmm(weight, self.up, self.down, alpha=self.scale)


def run_block(
    block: Block, x: Tensor, normed: Tensor, norms: Sequence[ops.Modulation], cache: Tensor,
    span: Span, operations: ops.Ops,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """`Block.forward`, with any updates kept apart."""
    if not parametrize.is_parametrized(block.qkv):
        return block.forward(x, normed, norms, cache, span, operations)
    layers: list[Any] = [block.qkv, block.out, block.gate_up, block.down]
    stand_in: Any = _Block(*(_Layer(layer.parametrizations.weight) for layer in layers))
    return Block.forward(stand_in, x, normed, norms, cache, span, _APART)


class _Layer(NamedTuple):
    weight: parametrize.ParametrizationList


class _Block(NamedTuple):
    qkv: _Layer
    out: _Layer
    gate_up: _Layer
    down: _Layer


def _linear(x: Tensor, weight: Any) -> Tensor:
    frozen, update = weight.original, weight[0]
    return torch.addmm(
        F.linear(x, frozen), F.linear(x, update.down), update.up.T, alpha=update.scale
    )


_APART = replace(
    ops.PLAIN,
    project_qkv=partial(ops.project_qkv, linear=_linear),
    gated_mlp=partial(ops.gated_mlp, linear=_linear),
    close_branch=partial(ops.close_branch, linear=_linear),
)
