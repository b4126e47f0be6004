"""The four operations of a Gemma block. Each is the specification of its faster stand-ins.

Tokens are flattened to rows (batch * tokens). The residual stream, norm statistics, softmax and
RoPE are float32; matrix products take the weights' dtype.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pi0_model.network import fp8

NORM_EPS = 1e-6
MASKED = -1e30  # finite, so that a row that sees nothing gives no NaN


class Modulation(NamedTuple):
    """An RMS norm's scale and shift, and the gate on the branch that follows it.

    Each is [width], or [rows, width] where tokens differ in their flow time.
    """

    scale: Tensor
    shift: Tensor | None = None
    gate: Tensor | None = None


def linear(x: Tensor, weight: Tensor | fp8.Scaled, bias: Tensor | None = None) -> Tensor:
    if isinstance(weight, fp8.Scaled):  # only in Gemma, which has no biases
        return fp8.linear(x, weight)
    if weight.is_mkldnn:  # prepacked by the engine for a CPU
        product: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
        return product
    return F.linear(x, weight, bias)


def gelu_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if weight.is_mkldnn:
        product: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "gelu", [], "tanh")
        return product
    return F.gelu(F.linear(x, weight, bias), approximate="tanh")


def rms_norm(x: Tensor, scale: Tensor, shift: Tensor | None) -> Tensor:
    normed = F.rms_norm(x, x.shape[-1:], eps=NORM_EPS)
    return normed * scale if shift is None else torch.addcmul(shift, normed, scale)


def project_qkv(normed: Tensor, weight: Tensor, rope: Tensor, cache: Tensor) -> Tensor:
    """Return rotated queries [rows, heads * head_dim]; store keys and values in the first slots.

    rope: [rows, 2, head_dim / 2], cosines then sines. cache: [2, batch, slots, head_dim].
    """
    _, batch, _, head_dim = cache.shape
    heads = linear(normed, weight).unflatten(-1, (-1, head_dim))
    low, high = heads[:, :-1].float().chunk(2, dim=-1)
    cos, sin = rope[:, :1], rope[:, 1:]
    rotated = torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1).to(cache.dtype)
    entries = torch.stack([rotated[:, -1], heads[:, -1]]).unflatten(1, (batch, -1))
    cache[:, :, : entries.shape[2]] = entries
    return rotated[:, :-1].flatten(1).contiguous()


def visible_slots(queries: Tensor, cache: Tensor, first: Tensor | None, end: Tensor) -> Tensor:
    """Token t of batch entry b sees from slot first[t], or 0, up to end[b].

    The result broadcasts to [batch, tokens * heads, slots].
    """
    slot = torch.arange(cache.shape[2], device=cache.device)
    seen = slot < end[:, None, None]
    if first is None:
        return seen
    return seen & (slot >= first.repeat_interleave(queries.shape[1] // cache.shape[3])[:, None])


def attend(queries: Tensor, cache: Tensor, first: Tensor | None, end: Tensor) -> Tensor:
    _, batch, _, head_dim = cache.shape
    # With one key/value head, the query heads fold into rows.
    scores = (queries * head_dim**-0.5).view(batch, -1, head_dim) @ cache[0].mT
    seen = visible_slots(queries, cache, first, end)
    scores += torch.where(seen, 0, MASKED).to(scores.dtype)
    attended: Tensor = scores.softmax(-1) @ cache[1]
    return attended.view_as(queries)


def gated_mlp(normed: Tensor, weight: Tensor | fp8.Scaled) -> Tensor | fp8.Scaled:
    """The MLP's first half. weight: the gate's rows, then the up projection's."""
    gate, up = linear(normed, weight).chunk(2, dim=-1)
    hidden = F.gelu(gate, approximate="tanh") * up
    # Quantised here for the second half, so that it compiles into one pass with the activation.
    return fp8.quantized(hidden) if isinstance(weight, fp8.Scaled) else hidden


def close_branch(
    branch: Tensor,
    weight: Tensor,
    residual: Tensor,
    gate: Tensor | None,
    scale: Tensor,
    shift: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Project a branch onto the residual stream. Return the stream, and its norm for the next."""
    update = linear(branch, weight)
    residual = residual + (update if gate is None else update * gate)
    return residual, rms_norm(residual, scale, shift).to(branch.dtype)


@dataclass(frozen=True)
class Ops:
    """What the model calls. The engine swaps in compiled forms and kernels from outside."""

    project_qkv: Callable[..., Tensor] = project_qkv
    attend: Callable[..., Tensor] = attend
    gated_mlp: Callable[..., Tensor | fp8.Scaled] = gated_mlp
    close_branch: Callable[..., tuple[Tensor, Tensor]] = close_branch
    project: Callable[..., Tensor] = linear  # the float32 layers around each denoising step
    close_attention: Callable[..., tuple[Tensor, Tensor]] | None = None  # attend and close_branch


PLAIN = Ops()
