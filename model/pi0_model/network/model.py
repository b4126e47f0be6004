"""The parameters of the three policies, and what the expert derives from the flow time."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pi0_model.network.gemma import Gemma
from pi0_model.network.ops import PLAIN, Modulation, Ops
from pi0_model.network.siglip import Siglip
from pi0_model.network.sizes import ModelSizes


class TimeCondition(NamedTuple):
    """All that depends on the flow time alone, and so can be tabulated.

    Serving has one time for a whole batch. Training has [batch, 1] of them, where `...` stands.
    """

    action_weight: Tensor  # [expert width, action width]
    action_bias: Tensor  # [..., expert width]
    norms: list[Modulation]
    norm_table: Tensor | None = None  # π0.5's `norms` as one tensor: [norms, 3, ..., expert width]

    def with_rows(self, rows: Tensor, other: "TimeCondition") -> "TimeCondition":
        """One for each action token: `other` where `rows` [batch, horizon, 1] is set."""
        bias, norms = torch.where(rows, other.action_bias, self.action_bias), self.norms
        if self.norm_table is not None and other.norm_table is not None:
            by_entry = len(norms), 3, -1, 1, bias.shape[-1]
            table = torch.where(
                rows, other.norm_table.view(by_entry), self.norm_table.view(by_entry)
            )
            norms = [Modulation(*parts) for parts in table.flatten(2, 3)]
        return TimeCondition(self.action_weight, bias, norms)


def embed_time(time: Tensor, width: int, min_period: float, max_period: float) -> Tensor:
    """`time` is float32, as in training: the shortest periods notice its rounding."""
    fractions = torch.linspace(0, 1, width // 2, dtype=torch.float64, device=time.device)
    periods = min_period * (max_period / min_period) ** fractions
    angles = 2 * math.pi * time.double()[..., None] / periods
    return torch.cat([angles.sin(), angles.cos()], dim=-1).float()


class PaliGemma(nn.Module):
    def __init__(self, sizes: ModelSizes) -> None:
        super().__init__()
        self.sizes = sizes
        self.vision = Siglip(sizes.vision, sizes.language.width)
        self.embedding = nn.Parameter(torch.zeros(sizes.vocabulary, sizes.language.width))
        self.language = Gemma(sizes.language, cache_only=sizes.expert is not None)

    def embed_text(self, tokens: Tensor) -> Tensor:
        return F.embedding(tokens, self.embedding).float() * math.sqrt(self.sizes.language.width)


class Pi0Fast(PaliGemma):
    def __init__(self, sizes: ModelSizes) -> None:
        super().__init__(sizes)
        self.head = nn.Parameter(torch.zeros_like(self.embedding)) if sizes.own_head else None

    def logits(self, hidden: Tensor, ops: Ops = PLAIN) -> Tensor:
        head = self.embedding if self.head is None else self.head
        return ops.logits(hidden.to(head.dtype), head)


class Pi0(PaliGemma):
    """π0 and π0.5."""

    def __init__(self, sizes: ModelSizes) -> None:
        super().__init__(sizes)
        if sizes.expert is None:
            raise ValueError(f"{sizes.kind} has no action expert")
        width, pi0 = sizes.expert.width, sizes.kind == "pi0"
        self.expert = Gemma(sizes.expert, adaptive=not pi0)
        self.state_in = nn.Linear(sizes.state_width, width) if pi0 else None
        self.action_in = nn.Linear(sizes.action_width, width)
        self.time_in = nn.Linear(2 * width if pi0 else width, width)
        self.time_out = nn.Linear(width, width)
        self.action_out = nn.Linear(width, sizes.action_width)

    def condition_on(self, time_embedding: Tensor) -> TimeCondition:
        weight, bias = self.action_in.weight, self.action_in.bias
        if self.sizes.kind == "pi05":
            condition = F.silu(self.time_out(F.silu(self.time_in(time_embedding))))
            table = torch.stack([torch.stack(norm(condition)) for norm in self.expert.norms])
            return TimeCondition(weight, bias, [Modulation(*parts) for parts in table], table)
        # time_in([action_in(x), time]) is affine in x, so the two layers fold into one.
        weight = self.time_in.weight[:, : weight.shape[0]] @ weight
        bias = self.time_in(torch.cat([bias.expand_as(time_embedding), time_embedding], dim=-1))
        return TimeCondition(weight, bias, self.expert.modulations())

    def embed_actions(self, actions: Tensor, time: TimeCondition, ops: Ops = PLAIN) -> Tensor:
        pi0 = self.sizes.kind == "pi0"
        tokens = ops.embed_actions(actions, time.action_weight, time.action_bias, pi0)
        return ops.project(tokens, self.time_out.weight, self.time_out.bias) if pi0 else tokens


Model = Pi0 | Pi0Fast
