"""Filling a model from stored tensors, piece by piece, straight to its device and dtype."""

import itertools
import logging
import os
import re
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from pi0_model.checkpoint.fingerprint import hash_values
from pi0_model.checkpoint.layout import parts_by_parameter
from pi0_model.checkpoint.stored import Piece, StoredTensor
from pi0_model.errors import SetupError
from pi0_model.network.model import Model, Pi0, Pi0Fast
from pi0_model.network.sizes import ModelSizes

log = logging.getLogger(__name__)

# The large matrix products. Norms and the patch, state, time and action layers stay float32.
_IN_COMPUTE_DTYPE = re.compile(r"embedding|^head|\.blocks\.|\.last_kv\.|\.projector\.")
_THREADS = min(4, os.cpu_count() or 1)  # reading, decompressing and hashing each use one core


class _Parameter:
    """It exists from its first piece to its last, and then belongs to whoever takes it."""

    def __init__(
        self, allocate: Callable[[], Tensor], pieces: int, take: Callable[[Tensor], None]
    ) -> None:
        self._allocate, self._missing, self._take = allocate, pieces, take
        self._values: Tensor | None = None
        self._lock = threading.Lock()

    @contextmanager
    def filling_a_piece(self) -> Iterator[Tensor]:
        with self._lock:
            values = self._values = self._allocate() if self._values is None else self._values
        yield values
        with self._lock:
            self._missing -= 1
            if self._missing:
                return
        self._values = None
        self._take(values)


class _Job(NamedTuple):
    tensor_name: str
    piece: Piece
    parameter: _Parameter
    rows: slice  # the stored tensor's, within the parameter


def empty_model(sizes: ModelSizes) -> Model:
    """On the meta device, and without gradients."""
    with torch.device("meta"):
        model = Pi0Fast(sizes) if sizes.kind == "pi0_fast" else Pi0(sizes)
    return model.requires_grad_(False).eval()


def model_bytes(sizes: ModelSizes, dtype: torch.dtype) -> int:
    parameters = empty_model(sizes).named_parameters()
    return sum(values.numel() * _dtype_of(name, dtype).itemsize for name, values in parameters)


def build_model(
    sizes: ModelSizes,
    tensors: Mapping[str, StoredTensor],
    device: torch.device,
    dtype: torch.dtype,
) -> tuple[Model, bytes]:
    """Return the model, and the digest of `read_parameters`."""
    model = empty_model(sizes)
    parameters: dict[str, Tensor] = {}
    digest = read_parameters(sizes, tensors, device, dtype, parameters.__setitem__)
    model.load_state_dict(parameters, strict=True, assign=True)
    return model, digest


def read_parameters(
    sizes: ModelSizes,
    tensors: Mapping[str, StoredTensor],
    device: torch.device,
    dtype: torch.dtype,
    take: Callable[[str, Tensor], None],
    before_piece: Callable[[], None] = lambda: None,
    in_parallel: bool = True,
) -> bytes:
    """Give `take` each parameter as soon as it is whole, on the thread that has read it.

    Return a digest of the stored weights that no device or dtype changes.
    """
    jobs = []
    for name, parts in parts_by_parameter(sizes).items():
        stored = [tensors[part.name] for part in parts]
        ends = list(itertools.accumulate(tensor.shape[0] for tensor in stored))
        shape = ends[-1], *stored[0].shape[1:]
        # On a CPU this takes memory only as it is filled.
        allocate = partial(torch.empty, shape, dtype=_dtype_of(name, dtype), device=device)
        parameter = _Parameter(allocate, sum(len(t.pieces) for t in stored), partial(take, name))
        for tensor, end in zip(stored, ends, strict=True):
            rows = slice(end - tensor.shape[0], end)
            jobs += [_Job(tensor.name, piece, parameter, rows) for piece in tensor.pieces]
    return b"".join(_fill_all(jobs, before_piece, in_parallel))


def _dtype_of(parameter: str, compute_dtype: torch.dtype) -> torch.dtype:
    return compute_dtype if _IN_COMPUTE_DTYPE.search(parameter) else torch.float32


def _fill_all(jobs: list[_Job], before_piece: Callable[[], None], in_parallel: bool) -> list[bytes]:
    """Return each job's digest."""
    lanes: dict[Hashable, list[int]] = defaultdict(list)
    for index in sorted(range(len(jobs)), key=lambda index: jobs[index].piece.order):
        lanes[jobs[index].piece.lane or jobs[index].tensor_name].append(index)
    digests = [b""] * len(jobs)

    def fill_lane(indices: list[int]) -> int:
        for index in indices:
            before_piece()
            tensor_name, piece, parameter, rows = jobs[index]
            with parameter.filling_a_piece() as values:
                digests[index] = _fill(tensor_name, piece, piece.place(values[rows]))
            del values  # which `take` may have dropped
        return len(indices)

    loaded = 0
    with ThreadPoolExecutor(_THREADS, "weights") as threads:
        for count in (threads.map if in_parallel else map)(fill_lane, lanes.values()):
            before, loaded = loaded, loaded + count
            if 4 * loaded // len(jobs) > 4 * before // len(jobs):
                log.info("loading weights: %d%%", 100 * loaded // len(jobs))
    return digests


def _fill(tensor_name: str, piece: Piece, destination: Tensor) -> bytes:
    values = piece.read()
    if values.is_meta:
        return b""
    digest = hash_values(values)
    if piece.lora:
        left, right, scale = piece.lora()
        # The factors are hashed, since their product's rounding differs between processors.
        digest += hash_values(left) + hash_values(right) + float(scale).hex().encode()
        update = (left.float() @ right.float()).reshape_as(values)
        values = values.float().add(update, alpha=scale)
    if not all(extreme.isfinite() for extreme in values.aminmax()):
        raise SetupError(f"tensor {tensor_name} holds values that are not finite")
    if destination.is_cpu and destination.ndim == 2 and destination.stride(1) > 1:
        # torch transposes three times as fast into a whole tensor as into part of one.
        destination, values = destination.T, values.to(destination.dtype).T.contiguous()
    destination.copy_(values)
    return digest
