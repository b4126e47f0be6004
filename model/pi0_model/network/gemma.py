"""Gemma, as the language model and as the action expert."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from pi0_model.network.ops import PLAIN, Modulation, Ops
from pi0_model.network.sizes import GemmaSizes

ROPE_BASE = 10_000.0


class Span(NamedTuple):
    """Where a run of tokens stands, and which cache slots it sees."""

    rope: Tensor  # [batch * tokens, 2, head_dim / 2]
    first: Tensor | None  # [tokens]
    end: Tensor  # [batch]


def rope_frequencies(head_dim: int, rounded_to: torch.dtype = torch.float32) -> Tensor:
    exponents = torch.arange(0, head_dim, 2, dtype=torch.float32, device="cpu") / head_dim
    frequencies: Tensor = 1.0 / ROPE_BASE**exponents
    return frequencies.to(rounded_to).float()


def rope_table(positions: Tensor, frequencies: Tensor) -> Tensor:
    angles = positions.reshape(-1, 1).float() * frequencies
    return torch.stack([angles.cos(), angles.sin()], dim=1)


class Norm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(width))

    def forward(self) -> Modulation:
        return Modulation(1 + self.weight)


class AdaptiveNorm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.dense = nn.Linear(width, 3 * width)

    def forward(self, condition: Tensor) -> Modulation:
        scale, shift, gate = self.dense(condition).chunk(3, dim=-1)
        return Modulation(1 + scale, shift, gate)


class Block(nn.Module):
    def __init__(self, sizes: GemmaSizes) -> None:
        super().__init__()
        attention_width = sizes.heads * sizes.head_dim
        self.qkv = nn.Linear(sizes.width, attention_width + 2 * sizes.head_dim, bias=False)
        self.out = nn.Linear(attention_width, sizes.width, bias=False)
        self.gate_up = nn.Linear(sizes.width, 2 * sizes.mlp_width, bias=False)
        self.down = nn.Linear(sizes.mlp_width, sizes.width, bias=False)

    def forward(
        self, x: Tensor, normed: Tensor, norms: Sequence[Modulation], cache: Tensor, span: Span,
        ops: Ops,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        """Takes and returns the residual stream with its norm, so that the two fuse."""
        attention, mlp, following = norms
        queries = ops.project_qkv(normed, self.qkv.weight, span.rope, cache)
        attending = queries, cache, span.first, span.end
        closing = self.out.weight, x, attention.gate, mlp.scale, mlp.shift
        if ops.close_attention:
            x, normed = ops.close_attention(*attending, *closing)
        else:
            x, normed = ops.close_branch(ops.attend(*attending), *closing)
        hidden = ops.gated_mlp(normed, self.gate_up.weight)
        return (ops.close_mlp or ops.close_branch)(
            hidden, self.down.weight, x, mlp.gate, following.scale, following.shift
        )


RunBlock = Callable[..., tuple[Tensor, Tensor]]


class Gemma(nn.Module):
    """With `cache_only`, the last layer ends at its keys and values: nothing reads further."""

    def __init__(self, sizes: GemmaSizes, *, adaptive: bool = False, cache_only: bool = False):
        super().__init__()
        whole = sizes.depth - cache_only
        self.blocks = nn.ModuleList(Block(sizes) for _ in range(whole))
        # Two per block, then the final norm, or the one before `last_kv`.
        norm = AdaptiveNorm if adaptive else Norm
        self.norms = nn.ModuleList(norm(sizes.width) for _ in range(2 * whole + 1))
        self.last_kv = nn.Linear(sizes.width, 2 * sizes.head_dim, False) if cache_only else None

    def modulations(self) -> list[Modulation]:
        """For a Gemma that is not adaptive."""
        return [norm() for norm in self.norms]

    def forward(
        self,
        x: Tensor,
        norms: Sequence[Modulation],
        cache: Tensor | list[Tensor],
        span: Span,
        ops: Ops = PLAIN,
        run_block: RunBlock = Block.forward,
    ) -> Tensor:
        """Return the residual stream [rows, width], before the last of `norms`.

        cache: [depth, 2, batch, slots, head_dim]. These tokens take its first slots.
        """
        normed = ops.norm(x, norms[0].scale, norms[0].shift, cache[0].dtype)
        for i, block in enumerate(self.blocks):
            x, normed = run_block(block, x, normed, norms[2 * i : 2 * i + 3], cache[i], span, ops)
        if self.last_kv is not None:
            PLAIN.project_qkv(normed, self.last_kv.weight, span.rope, cache[-1])
        return x
