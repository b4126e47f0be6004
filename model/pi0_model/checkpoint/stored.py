"""What the readers take and give."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from pi0_model.recipe import Recipe


class Piece(NamedTuple):
    """Part of a tensor. A file that stacks layers is read in its own order, never whole."""

    read: Callable[[], Tensor]
    place: Callable[[Tensor], Tensor] = Tensor.detach  # the view of the tensor that it fills
    order: tuple[Any, ...] = ()


@dataclass(frozen=True)
class StoredTensor:
    name: str  # as the checkpoint spells it
    shape: tuple[int, ...]
    pieces: tuple[Piece, ...]  # not read yet
    is_bfloat16: bool = False


class Stored(NamedTuple):
    recipe: Recipe
    tensors: Mapping[str, StoredTensor]  # under the names in layout.py
    tokenizer_name: str | None = None  # those that it was trained with, where it says
    action_tokenizer_name: str | None = None
    pruned: bool = False  # it has only the tensors that are read


@dataclass(frozen=True, kw_only=True)
class Extras:
    """Where to find what a checkpoint lacks. Each is the flag of the same name."""

    tokenizer: str | None = None
    action_tokenizer: str | None = None
    config: str | None = None
    norm_stats: str | None = None
    base_checkpoint: str | None = None
    bucket_credentials: str = "anon"
