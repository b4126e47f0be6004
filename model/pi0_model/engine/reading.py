"""A checkpoint as a source of weights: each parameter is read, hashed, and handed on or dropped."""

import logging
import time
from contextlib import nullcontext

import torch
from torch import Tensor

from pi0_model.backends.backend import Target
from pi0_model.checkpoint.load import Checkpoint
from pi0_model.checkpoint.store import content_of
from pi0_model.checkpoint.weights import model_bytes, read_parameters
from pi0_model.engine.cores import on_one_core
from pi0_model.engine.memory import require_memory, trim_heap
from pi0_model.engine.slices import end_slice, is_sliced, pause
from pi0_model.engine.weights import Source, Take

log = logging.getLogger(__name__)

_SPARE_SHARE = 0.1  # of the weights' size stays free, for a batch's activations and for the check
_PIECES_PER_LOOK = 8  # at the free memory; a piece has up to 4 MiB


class CheckpointReader:
    fingerprint: str  # once it has read

    def __init__(self, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype) -> None:
        self._checkpoint, self._target = checkpoint, Target(checkpoint.sizes, device, dtype)
        self._bytes, self._pieces = model_bytes(checkpoint.sizes, dtype), 0

    def source(self) -> Source:
        return Source(self._target, self._read, self._require_spare_memory)

    def require_room_for_all(self) -> None:
        """For a model that can share nothing. Otherwise only reading shows what it takes."""
        if not self._target.on_gpu:
            require_memory(int((1 + _SPARE_SHARE) * self._bytes))

    def _read(self, take: Take) -> None:
        # Whether the store has a tensor shows only after rounding it, merging its LoRA update and
        # hashing it. So each is put together on the host first.
        def hash_and_take(name: str, values: Tensor) -> None:
            take(name, values, content_of(values, self._give_way))

        started, checkpoint, target = time.monotonic(), self._checkpoint, self._target
        self._require_spare_memory()
        with on_one_core() if is_sliced() else nullcontext():
            digest = read_parameters(
                checkpoint.sizes, checkpoint.tensors, torch.device("cpu"), target.dtype,
                hash_and_take, self._before_piece, in_parallel=not is_sliced(),
            )  # fmt: skip
        trim_heap()
        self.fingerprint = checkpoint.fingerprint(digest)
        log.info("weights loaded in %.1f s", time.monotonic() - started)

    def _before_piece(self) -> None:
        self._give_way()
        self._pieces += 1
        if self._pieces % _PIECES_PER_LOOK == 0:
            self._require_spare_memory()

    def _give_way(self) -> None:
        """A CPU's batches need every core. A GPU's are not delayed by reading."""
        if self._target.on_gpu:
            end_slice()
        else:
            pause()

    def _require_spare_memory(self) -> None:
        require_memory(int(_SPARE_SHARE * self._bytes))
