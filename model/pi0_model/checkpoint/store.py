"""Holding equal tensors once, for as long as something uses them."""

import threading
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

try:
    from xxhash import xxh3_128 as _hasher
except ImportError:  # a server always has it, but a machine that only times the model may not
    from hashlib import sha256 as _hasher  # type: ignore[assignment]

_BYTES_AT_ONCE = 2**22


class Content(NamedTuple):
    """Equal for two tensors if their bits are, whatever files they came from."""

    digest: bytes
    shape: tuple[int, ...]
    dtype: torch.dtype


def content_of(values: Tensor, between_pieces: Callable[[], None] = lambda: None) -> Content:
    """Of a contiguous tensor on the CPU."""
    hasher = _hasher()
    for piece in values.view(-1).view(torch.uint8).split(_BYTES_AT_ONCE):
        hasher.update(piece.numpy().data)
        between_pieces()
    return Content(hasher.digest(), tuple(values.shape), values.dtype)


class Share:
    """A tensor, or a structure of tensors. It stays in its store while someone keeps this."""

    def __init__(self, value: Any) -> None:
        self.value = value
        self.bytes = sum(part.numel() * part.element_size() for part in tree_leaves(value))


class TensorStore:
    """Any thread may use it."""

    def __init__(self) -> None:
        self._shares: WeakValueDictionary[Hashable, Share] = WeakValueDictionary()
        self._lock = threading.Lock()

    def find(self, key: Hashable) -> Share | None:
        return self._shares.get(key)

    def add(self, key: Hashable, value: Any) -> Share:
        """What is there already wins."""
        with self._lock:
            return self._shares.setdefault(key, Share(value))

    def bytes(self) -> int:
        with self._lock:
            return sum(share.bytes for share in self._shares.values())
