"""The kernels as backends. Triton is imported late, since only a CUDA build of torch has it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from pi0_model.backends.backend import Backend, Choice, Stage, Target
from pi0_model.backends.triton import tiles
from pi0_model.network.ops import Ops
from pi0_model.network.sizes import ModelSizes


class Triton(Backend):
    compiles = True

    def __init__(self, forms_by_stage: Mapping[Stage, Callable[[int], tiles.Candidates]]) -> None:
        """Each function gives the candidates for a batch size."""
        self._forms_by_stage = forms_by_stage

    def suits(self, target: Target) -> bool:
        return target.on_gpu and target.dtype == torch.bfloat16 and _fits_tiles(target.sizes)

    def ops(self, below: Ops, target: Target, choice: Choice) -> Ops:
        from pi0_model.backends.triton import launch

        kernels: dict[str, Any] = {
            op: partial(getattr(launch, op), form) for op, form in tiles.forms_in(choice).items()
        }
        return replace(below, **kernels)

    def candidates(self, target: Target, stage: Stage, batch: int) -> Mapping[str, Sequence[Any]]:
        # Decoding one token is bound by reading the weights, which cuBLAS already does well.
        if stage == "denoise" and not target.sizes.expert:
            return {}
        return self._forms_by_stage[stage](batch) if stage in self._forms_by_stage else {}

    def is_too_large(self, error: Exception) -> bool:
        from triton.runtime.errors import OutOfResources

        return isinstance(error, OutOfResources)


# The large MLPs are apart from the rest, since a path has them in one format or the other.
KERNELS = Triton(
    {"vision": tiles.for_vision, "prefix": tiles.for_prefix, "denoise": tiles.for_expert}
)
MLP_KERNELS = Triton({"vision": tiles.for_vision_mlp, "prefix": tiles.for_prefix_mlp})
FP8_MLP_KERNELS = Triton({"vision": tiles.for_vision_fp8, "prefix": tiles.for_prefix_fp8})


def _fits_tiles(sizes: ModelSizes) -> bool:
    gemmas = [gemma for gemma in (sizes.language, sizes.expert) if gemma]
    powers_of_two = [n for gemma in gemmas for n in (gemma.width, gemma.head_dim)]
    multiples = (
        *(*powers_of_two, *(gemma.mlp_width for gemma in gemmas)),
        *(sizes.action_width, sizes.vision.width, sizes.vision.tokens),
    )
    heads = sizes.language.heads
    return all(n.bit_count() == 1 for n in (*powers_of_two, heads)) and all(
        n % 16 == 0 for n in multiples
    )
