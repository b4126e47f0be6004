"""One of the language model's MLPs by itself, through a backend's weights and operations."""

import torch

from pi0_model.backends.backend import Target
from pi0_model.backends.registry import BACKENDS
from pi0_model.network.ops import PLAIN

ON_A_CPU = Target(None, torch.device("cpu"), torch.bfloat16)


def backend_mlp(name, gate_up, down):
    """A function from float32 rows to the MLP's output."""
    backend = BACKENDS[name]
    ops = backend.ops(PLAIN, ON_A_CPU, {})
    gate_up, down = (
        backend.weight(f"language.blocks.0.{layer}", weight.bfloat16())
        for layer, weight in (("gate_up", gate_up), ("down", down))
    )

    def mlp(normed):
        hidden, residual = ops.gated_mlp(normed.bfloat16(), gate_up), torch.zeros_like(normed)
        close = ops.close_mlp or ops.close_branch
        return close(hidden, down, residual, None, torch.ones(normed.shape[1]), None)[0]

    return mlp
