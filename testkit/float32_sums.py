"""The kernels' arithmetic on a CPU: bfloat16 inputs, and float32 until an operation's result."""

from dataclasses import replace
from functools import partial

import torch.nn.functional as F

from pi0_model.backends.backend import Backend
from pi0_model.network import ops


class Float32Sums(Backend):
    def ops(self, below, target, choice):
        return replace(
            below,
            project_qkv=partial(ops.project_qkv, linear=_linear),
            attend=_attend,
            gated_mlp=_gated_mlp,
            close_branch=partial(ops.close_branch, linear=_linear),
            vision_close_branch=partial(ops.vision_close_branch, linear=_linear),
        )


def _linear(*tensors):
    return F.linear(*(tensor.float() for tensor in tensors))


def _attend(queries, cache, first, end):
    return ops.attend(queries.float(), cache.float(), first, end).to(queries.dtype)


def _gated_mlp(normed, weight):
    return ops.gated_mlp(normed, weight, _linear).to(normed.dtype)
