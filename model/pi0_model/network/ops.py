"""The operations of Gemma, SigLIP and an Euler step. Each specifies its faster stand-ins.

Tokens are flattened to rows (batch * tokens). The residual stream, norm statistics, softmax and
RoPE are float32; matrix products take the weights' dtype. An operation that takes `linear`
can be reused with another kind of product.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

NORM_EPS = 1e-6
MASKED = -1e30  # finite, so that a row that sees nothing gives no NaN

Linear = Callable[..., Tensor]  # as F.linear


class Modulation(NamedTuple):
    """An RMS norm's scale and shift, and the gate on the branch that follows it.

    Each is [width], or [rows, width] where tokens differ in their flow time.
    """

    scale: Tensor
    shift: Tensor | None = None
    gate: Tensor | None = None


def rms_norm(x: Tensor, scale: Tensor, shift: Tensor | None) -> Tensor:
    normed = F.rms_norm(x, x.shape[-1:], eps=NORM_EPS)
    return normed * scale if shift is None else torch.addcmul(shift, normed, scale)


def norm(x: Tensor, scale: Tensor, shift: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Before the first block, and after the last."""
    return rms_norm(x, scale, shift).to(dtype)


def project_qkv(
    normed: Tensor, weight: Tensor, rope: Tensor, cache: Tensor, linear: Linear = F.linear
) -> Tensor:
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


def gated_mlp(normed: Tensor, weight: Tensor, linear: Linear = F.linear) -> Tensor:
    """The MLP's first half. weight: the gate's rows, then the up projection's."""
    gate, up = linear(normed, weight).chunk(2, dim=-1)
    return F.gelu(gate, approximate="tanh") * up


def close_branch(
    branch: Tensor,
    weight: Tensor,
    residual: Tensor,
    gate: Tensor | None,
    scale: Tensor,
    shift: Tensor | None,
    linear: Linear = F.linear,
) -> tuple[Tensor, Tensor]:
    """Project a branch onto the residual stream. Return the stream, and its norm for the next."""
    update = linear(branch, weight)
    residual = residual + (update if gate is None else update * gate)
    return residual, rms_norm(residual, scale, shift).to(branch.dtype)


def vision_qkv(normed: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.linear(normed, weight, bias)


def vision_attend(qkv: Tensor, tokens: int, heads: int) -> Tensor:
    """Within each image: [images * tokens, 3 * width] to [images * tokens, width]."""
    width = qkv.shape[1] // 3
    by_head = qkv.view(-1, tokens, 3, heads, width // heads).permute(2, 0, 3, 1, 4)
    return F.scaled_dot_product_attention(*by_head).transpose(1, 2).reshape(-1, width)


def vision_mlp(normed: Tensor, weight: Tensor, bias: Tensor, linear: Linear = F.linear) -> Tensor:
    """The MLP's first half."""
    return F.gelu(linear(normed, weight, bias), approximate="tanh")


def vision_close_branch(
    branch: Tensor,
    weight: Tensor,
    bias: Tensor,
    residual: Tensor,
    scale: Tensor,
    shift: Tensor,
    linear: Linear = F.linear,
) -> tuple[Tensor, Tensor]:
    """As `close_branch`, with a bias and a layer norm."""
    residual = residual + linear(branch, weight, bias)
    normed = F.layer_norm(residual, residual.shape[-1:], scale, shift, NORM_EPS)
    return residual, normed.to(branch.dtype)


def embed_actions(actions: Tensor, weight: Tensor, bias: Tensor, activate: bool) -> Tensor:
    """bias: [width], or one for each action."""
    tokens = F.linear(actions, weight) + bias
    return F.silu(tokens) if activate else tokens


class EulerStep(NamedTuple):
    """What one step does with its velocity. Points are [batch, horizon, action width]."""

    time: float
    size: float
    target: Tensor  # a point: what is left of the previous chunk
    weights: Tensor  # [batch, horizon]; zero where there is no target
    gain: float  # of the guidance toward the target, or 0
    clamps: bool  # whether the rows that have a weight are set to the target
    reached: Tensor  # the point that it reaches is written here
    forced: Tensor  # [batch, 1, 1]: whether the next step begins at `forced_point` instead
    forced_point: Tensor


def euler_step(x: Tensor, velocity: Tensor, step: EulerStep) -> Tensor:
    """Return the point where the next step begins."""
    weights = step.weights[..., None]
    if step.gain:  # this takes the Jacobian of the estimated actions for the identity
        error = step.target - torch.add(x, velocity, alpha=-step.time)
        velocity = torch.addcmul(velocity, weights, error, value=-step.gain)
    x = torch.add(x, velocity, alpha=-step.size, out=step.reached)
    if step.clamps:
        torch.where(weights > 0, step.target, x, out=x)
    return torch.where(step.forced, step.forced_point, x)


_Closing = Callable[..., tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class Ops:
    """What the model calls. Stand-ins are passed in from outside, with weights that suit them."""

    project_qkv: Callable[..., Tensor] = project_qkv
    attend: Callable[..., Tensor] = attend
    gated_mlp: Callable[..., object] = gated_mlp  # only what closes the MLP reads its result
    close_branch: _Closing = close_branch
    close_attention: _Closing | None = None  # `attend` and `close_branch` in one
    close_mlp: _Closing | None = None  # in place of `close_branch`, for the MLP alone
    norm: Callable[..., Tensor] = norm
    logits: Linear = F.linear  # π0-FAST's head

    # The float32 work around the expert in each denoising step.
    embed_actions: Callable[..., Tensor] = embed_actions
    project: Linear = F.linear
    euler_step: Callable[..., Tensor] = euler_step

    vision_qkv: Linear = vision_qkv
    vision_attend: Callable[..., Tensor] = vision_attend
    vision_mlp: Callable[..., object] = vision_mlp
    vision_close_branch: _Closing = vision_close_branch
    vision_close_mlp: _Closing | None = None  # as `close_mlp`


PLAIN = Ops()
