"""The kernels as a backend. Triton is imported late, since only a CUDA build of torch has it."""

import importlib.util
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from pi0_model.backends.backend import Backend, Choice, Stage, Target
from pi0_model.network.ops import Ops


class Triton(Backend):
    compiles = True

    def suits(self, target: Target) -> bool:
        if not (target.on_gpu and target.dtype == torch.bfloat16):
            return False
        if not importlib.util.find_spec("triton"):
            return False
        from pi0_model.backends.triton import tiles

        return tiles.supports(target.sizes)

    def ops(self, below: Ops, target: Target, choice: Choice) -> Ops:
        from pi0_model.backends.triton import launch, tiles

        kernels: dict[str, Any] = {
            op: partial(getattr(launch, op), tiles.tiling_from(numbers))
            for op, numbers in choice.items()
            if numbers
        }
        return replace(below, **kernels)

    def candidates(self, target: Target, stage: Stage, batch: int) -> Mapping[str, Sequence[Any]]:
        from pi0_model.backends.triton import tiles

        if stage == "prefix":
            return tiles.for_prefix(batch)
        # Decoding one token is bound by reading the weights, which cuBLAS already does well.
        return tiles.for_expert(batch) if stage == "denoise" and target.sizes.expert else {}

    def is_too_large(self, error: Exception) -> bool:
        from triton.runtime.errors import OutOfResources

        return isinstance(error, OutOfResources)
