"""How many of a CPU's cores a thread computes on."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_set_own_threads = getattr(ctypes.CDLL(None), "omp_set_num_threads", lambda _: None)


@contextmanager
def on_one_core() -> Iterator[None]:
    """For this thread alone. `torch.set_num_threads` would reach others too."""
    before = torch.get_num_threads()
    _set_own_threads(1)
    try:
        yield
    finally:
        _set_own_threads(before)
