"""The kernels as a backend. Triton is imported late, since only a CUDA build of torch has it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from pi0_model.backends.backend import Backend, Choice, Stage, Target
from pi0_model.network.ops import Ops
from pi0_model.network.sizes import ModelSizes


class Triton(Backend):
    compiles = True

    def suits(self, target: Target) -> bool:
        return target.on_gpu and target.dtype == torch.bfloat16 and _fits_tiles(target.sizes)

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


def _fits_tiles(sizes: ModelSizes) -> bool:
    gemmas = [gemma for gemma in (sizes.language, sizes.expert) if gemma]
    powers_of_two = [n for gemma in gemmas for n in (gemma.width, gemma.head_dim)]
    multiples = (*powers_of_two, *(gemma.mlp_width for gemma in gemmas), sizes.action_width)
    heads = sizes.language.heads
    return all(n.bit_count() == 1 for n in (*powers_of_two, heads)) and all(
        n % 16 == 0 for n in multiples
    )
