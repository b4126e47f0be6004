"""The kernels' arithmetic on a CPU: bfloat16 inputs, and float32 until an operation's result."""

from dataclasses import replace
from functools import partial

import torch.nn.functional as F

from pi0_model.backends.backend import STAGES, Backend
from pi0_model.engine.plan import Plan
from pi0_model.network import ops


class Float32Sums(Backend):
    def ops(self, below, target, choice):
        return replace(
            below,
            project_qkv=partial(ops.project_qkv, linear=_linear),
            attend=_attend,
            gated_mlp=_gated_mlp,
            close_branch=partial(ops.close_branch, linear=_linear),
            vision_mlp=_vision_mlp,
            vision_close_branch=partial(ops.vision_close_branch, linear=_linear),
        )


def like_the_kernels(sizes, fp8, **more):
    """It needs Float32Sums in the registry, as "sums". `more` adds a backend to a stage."""
    backends = dict.fromkeys(STAGES, ("sums",))
    if fp8:
        stages = ["prefix"] if sizes.expert else ["prefix", "denoise"]
        backends |= dict.fromkeys(stages, ("sums", "fp8")) | {"vision": ("padded", "sums", "fp8")}
    return Plan("emulated", backends | {stage: (*backends[stage], more[stage]) for stage in more})


def _linear(*tensors):
    return F.linear(*(tensor.float() for tensor in tensors))


def _attend(queries, cache, first, end):
    return ops.attend(queries.float(), cache.float(), first, end).to(queries.dtype)


def _vision_mlp(normed, weight, bias):
    return ops.vision_mlp(normed, weight, bias, _linear).to(normed.dtype)


def _gated_mlp(normed, weight):
    return ops.gated_mlp(normed, weight, _linear).to(normed.dtype)
