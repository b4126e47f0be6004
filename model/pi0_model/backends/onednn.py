"""The CPU's fast path: weights in oneDNN's blocked layout, and operations that suit it."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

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

    def plain_weight(self, layer: str, converted: Any) -> Tensor:
        if isinstance(converted, _GateAndUp):
            return torch.cat([half.to_dense() for half in converted])
        matrix: Tensor = converted.to_dense()
        return matrix

    def ops(self, below: ops.Ops, target: Target, choice: Choice) -> ops.Ops:
        return replace(
            below,
            project_qkv=partial(ops.project_qkv, linear=linear),
            attend=attend,
            gated_mlp=_gated_mlp,
            close_branch=partial(ops.close_branch, linear=linear),
            project=linear,
            logits=linear,
            vision_qkv=linear,
            vision_attend=vision_attend,
            vision_mlp=_gelu_linear,
            vision_close_branch=partial(ops.vision_close_branch, linear=linear),
        )


class _GateAndUp(NamedTuple):
    """Packed apart, so that the GELU fuses into the gate's product."""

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
    # oneDNN could fuse the multiplication too, but that slows its product by more than it saves.
    return _gelu_linear(normed, weight.gate).mul_(linear(normed, weight.up))


def attend(queries: Tensor, cache: Tensor, first: Tensor | None, end: Tensor) -> Tensor:
    """Fused attention wins on narrow heads; on wide ones, its products are slower than oneDNN's."""
    _, batch, _, head_dim = cache.shape
    if head_dim < _WIDE_HEAD:
        rows = queries.view(batch, 1, -1, head_dim)
        seen = ops.visible_slots(queries, cache, first, end)[:, None]
        attended = F.scaled_dot_product_attention(rows, cache[0, :, None], cache[1, :, None], seen)
        return attended.reshape_as(queries)
    if first is not None or queries.requires_grad:
        return ops.attend(queries, cache, first, end)
    # A CPU reads the lengths for free, so it leaves out the slots that a GPU has to mask.
    by_robot = (queries * head_dim**-0.5).view(batch, -1, head_dim)
    attended = torch.empty_like(by_robot)
    for robot, length in enumerate(end.tolist()):
        keys, values = cache[:, robot, :length]
        torch.mm(F.linear(by_robot[robot], keys).softmax(-1), values, out=attended[robot])
    return attended.view_as(queries)


def vision_attend(qkv: Tensor, tokens: int, heads: int) -> Tensor:
    """In bfloat16, oneDNN's products take two thirds of the time of torch's fused attention."""
    if qkv.dtype != torch.bfloat16:
        return ops.vision_attend(qkv, tokens, heads)
    head_dim = qkv.shape[1] // (3 * heads)
    images, scale = qkv.view(-1, tokens, 3, heads, head_dim), head_dim**-0.5
    attended = qkv.new_empty(len(images), tokens, heads, head_dim)
    for image, result in zip(images, attended, strict=True):  # so that the scores stay in cache
        queries, keys, values = image.permute(1, 2, 0, 3).contiguous()
        # Large scores round badly, so a second product takes off each row's peak before it rounds.
        peaks = (queries @ keys.mT).amax(-1, keepdim=True)
        scores = torch.baddbmm(peaks, queries, keys.mT, beta=-scale, alpha=scale)
        result.copy_((scores.softmax(-1) @ values).transpose(0, 1))
    return attended.view(len(qkv), -1)
