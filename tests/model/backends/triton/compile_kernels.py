"""Compile every tile at real sizes for a GPU that is not here: python compile_kernels.py 90

Prints each tile's shared memory as JSON. A process of its own, since it replaces Triton's driver.
"""

import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

from pi0_model.backends.triton import launch, tiles

capability, shared = int(sys.argv[1]), []


class AbsentDriver:
    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", capability, 32)


def compile_only(program, *arguments, run=triton.JITFunction.run, **options):
    shared.append(run(program, *arguments, **options | {"warmup": True}).metadata.shared)


def arguments_for(batch, tokens, width, mlp_width):
    def half(*shape):
        return torch.empty(shape, dtype=torch.bfloat16)

    rows, vector = batch * tokens, torch.empty(width)
    cache, residual = half(2, batch, 872, 256), torch.empty(rows, width)
    arguments = {
        "project_qkv": (half(rows, width), half(2560, width), torch.empty(rows, 2, 128), cache),
        "attend": (half(rows, 2048), cache, None, torch.empty(batch, dtype=torch.int64)),
        "gated_mlp": (half(rows, width), half(2 * mlp_width, width)),
        "close_branch": (half(rows, mlp_width), half(width, mlp_width), residual, *[vector] * 3),
        "project": (residual, torch.empty(width, width), vector),
    }
    closing = half(width, 2048), *arguments["close_branch"][2:]
    return arguments | {"close_attention": (*arguments["attend"], *closing)}


triton.runtime.driver.set_active(AbsentDriver())
triton.JITFunction.run = compile_only
launch.can_overlap = lambda device: capability >= 90
needs = {}
for batch in (1, 2, 4, 8):
    for stage, candidates, arguments in (
        ("expert", tiles.for_expert(batch), arguments_for(batch, 50, 1024, 4096)),
        ("prefix", tiles.for_prefix(batch), arguments_for(batch, 800, 2048, 16384)),
    ):
        for op, options in candidates.items():
            for tile in options:
                getattr(launch, op)(tile, *arguments[op])
                needs.setdefault(f"{stage} {op} at batch {batch}", []).append(max(shared))
                shared.clear()
print(json.dumps(needs))
