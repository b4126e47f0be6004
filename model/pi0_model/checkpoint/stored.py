"""What the readers take and give."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from pi0_model.errors import SetupError
from pi0_model.recipe import Recipe

# A piece this small stays in the processor's cache. The fingerprint depends on the number.
PIECE_VALUES = 2**20


class LowRank(NamedTuple):
    """A LoRA update: scale * left @ right."""

    left: Tensor
    right: Tensor
    scale: float


class Piece(NamedTuple):
    """Part of a tensor. A file that stacks layers is read in its own order, never whole."""

    read: Callable[[], Tensor]
    place: Callable[[Tensor], Tensor] = Tensor.detach  # the view of the tensor that it fills
    lora: Callable[[], LowRank] | None = None  # to add to what is read
    lane: Hashable = None  # one thread reads the pieces that share a lane
    order: tuple[Any, ...] = ()


def row_spans(rows: slice, row_values: int) -> list[slice]:
    """`rows`, cut into pieces."""
    step = max(1, PIECE_VALUES // max(1, row_values))
    return [slice(i, min(i + step, rows.stop)) for i in range(rows.start, rows.stop, step)]


class FileVersion:
    """Training may save over a checkpoint that is being loaded."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._first = self._current()

    def check(self) -> None:
        if self._current() != self._first:
            raise SetupError(f"{self._path} changed while it was being read; start again")

    def _current(self) -> tuple[int, ...] | None:
        try:
            status = self._path.stat()
        except OSError:
            return None
        return status.st_size, status.st_mtime_ns, status.st_ino


@dataclass(frozen=True)
class StoredTensor:
    name: str  # as the checkpoint spells it
    shape: tuple[int, ...]
    pieces: tuple[Piece, ...]  # not read yet
    is_bfloat16: bool = False


class StoredPolicy(NamedTuple):
    recipe: Recipe
    tensors: Mapping[str, StoredTensor]  # under the names in layout.py
    tokenizer_name: str | None = None  # those that it was trained with, where it says
    action_tokenizer_name: str | None = None
    pruned: bool = False  # it has only the tensors that are read
