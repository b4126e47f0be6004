"""Network sizes. They come from a checkpoint's tensor shapes."""

from dataclasses import dataclass
from typing import Literal

PolicyKind = Literal["pi0", "pi05", "pi0_fast"]


@dataclass(frozen=True)
class VisionSizes:
    width: int
    depth: int
    mlp_width: int
    heads: int
    patch: int
    tokens: int


@dataclass(frozen=True)
class GemmaSizes:
    """Every Gemma here has one key/value head, which all query heads share."""

    width: int
    depth: int
    mlp_width: int
    heads: int
    head_dim: int


@dataclass(frozen=True)
class ModelSizes:
    kind: PolicyKind
    vision: VisionSizes
    language: GemmaSizes
    expert: GemmaSizes | None  # π0-FAST has none, and so no action or state width either
    vocabulary: int
    action_width: int
    state_width: int  # 0 for π0.5, whose state is in the prompt
    own_head: bool = False  # π0-FAST's logits come from a second table, not the embedding
