"""Network sizes. They come from a checkpoint's tensor shapes."""

from dataclasses import dataclass
from typing import Literal

PolicyKind = Literal["pi0", "pi05"]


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
    expert: GemmaSizes
    vocabulary: int
    action_width: int
    state_width: int  # 0 for π0.5, whose state is in the prompt
