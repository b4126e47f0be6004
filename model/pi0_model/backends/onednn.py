"""The CPU's fast path: weights in oneDNN's blocked layout, and operations that suit it."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pi0_model.backends.backend import Backend, Choice, Target
from pi0_model.network import ops

_WIDE_HEAD = 128


class OneDnn(Backend):
    converts_weights = True

    def suits(self, target: Target) -> bool:
        if target.device.type != "cpu" or not torch.backends.mkldnn.is_available():
            return False
        return target.dtype == torch.float32 or bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())

    def weight(self, layer: str, plain: Tensor) -> object:
        if layer.endswith(".gate_up"):
            return _GateAndUp(*map(packed, plain.chunk(2)))
        return packed(plain)

    def ops(self, below: ops.Ops, target: Target, choice: Choice) -> ops.Ops:
        return replace(
            below,
            project_qkv=partial(ops.project_qkv, linear=linear),
            attend=attend,
            gated_mlp=_gated_mlp,
            close_branch=partial(ops.close_branch, linear=linear),
            vision_qkv=linear,
            vision_mlp=_gelu_linear,
            vision_close_branch=partial(ops.vision_close_branch, linear=linear),
        )


class _GateAndUp(NamedTuple):
    """Packed apart, so that the GELU and the multiplication fuse into the two products."""

    gate: Tensor
    up: Tensor


def packed(weight: Tensor) -> Tensor:
    blocked: Tensor = torch.ops.mkldnn._reorder_linear_weight(weight, 256)
    return blocked


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    product: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return product


def _gelu_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    product: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "gelu", [], "tanh")
    return product


def _gated_mlp(normed: Tensor, weight: _GateAndUp) -> Tensor:
    gate = _gelu_linear(normed, weight.gate)
    hidden: Tensor = torch.ops.mkldnn._linear_pointwise.binary(normed, gate, weight.up, None, "mul")
    return hidden


def attend(queries: Tensor, cache: Tensor, first: Tensor | None, end: Tensor) -> Tensor:
    """Fused attention wins on narrow heads; on wide ones, its products are slower than oneDNN's."""
    _, batch, _, head_dim = cache.shape
    if head_dim >= _WIDE_HEAD:
        return ops.attend(queries, cache, first, end)
    rows, seen = queries.view(batch, 1, -1, head_dim), ops.visible_slots(queries, cache, first, end)
    attended = F.scaled_dot_product_attention(
        rows, cache[0, :, None], cache[1, :, None], seen[:, None]
    )
    return attended.reshape_as(queries)
