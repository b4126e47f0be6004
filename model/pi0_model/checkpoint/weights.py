"""Filling a model from stored tensors, piece by piece, straight to its device and dtype."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Hashable, Mapping
from concurrent.futures import ThreadPoolExecutor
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


class _Job(NamedTuple):
    tensor_name: str
    piece: Piece
    destination: Tensor


def build_model(
    sizes: ModelSizes,
    tensors: Mapping[str, StoredTensor],
    device: torch.device,
    dtype: torch.dtype,
) -> tuple[Model, bytes]:
    """Return the model, and a digest of its stored weights that no device or dtype changes."""
    with torch.device("meta"):
        model = Pi0Fast(sizes) if sizes.kind == "pi0_fast" else Pi0(sizes)
    parameters, jobs = {}, []
    for name, parts in parts_by_parameter(sizes).items():
        # On a CPU this takes memory only as it is filled.
        parameter = parameters[name] = torch.empty(
            model.get_parameter(name).shape,
            dtype=dtype if _IN_COMPUTE_DTYPE.search(name) else torch.float32,
            device=device,
        )
        stored = [tensors[part.name] for part in parts]
        for tensor, rows in zip(stored, parameter.split([t.shape[0] for t in stored]), strict=True):
            jobs += [_Job(tensor.name, piece, piece.place(rows)) for piece in tensor.pieces]
    digests = _fill_all(jobs)
    model.load_state_dict(parameters, strict=True, assign=True)
    return model.requires_grad_(False).eval(), b"".join(digests)


def _fill_all(jobs: list[_Job]) -> list[bytes]:
    """Return each job's digest."""
    lanes: dict[Hashable, list[int]] = defaultdict(list)
    for index in sorted(range(len(jobs)), key=lambda index: jobs[index].piece.order):
        lanes[jobs[index].piece.lane or jobs[index].tensor_name].append(index)
    digests = [b""] * len(jobs)

    def fill_lane(indices: list[int]) -> int:
        for index in indices:
            digests[index] = _fill(*jobs[index])
        return sum(jobs[index].destination.numel() for index in indices)

    total, loaded = sum(job.destination.numel() for job in jobs), 0
    with ThreadPoolExecutor(_THREADS, "weights") as threads:
        for count in threads.map(fill_lane, lanes.values()):
            before, loaded = loaded, loaded + count
            if 4 * loaded // total > 4 * before // total:
                log.info("loading weights: %d%%", 100 * loaded // total)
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
