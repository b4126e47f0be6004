"""Compile the candidates at real sizes for a GPU that is not here.

    python compile_kernels.py CAPABILITY BATCH...

Prints what each compiles to as JSON. A process of its own, since it replaces Triton's driver.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget

from pi0_model.backends import fp8
from pi0_model.backends.triton import launch, tiles
from pi0_model.network.ops import EulerStep

capability, *batches = map(int, sys.argv[1:])
compiled = []


class AbsentDriver:
    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", capability, 32)


def compile_only(program, *arguments, run=triton.JITFunction.run, **options):
    compiled.append(describe(run(program, *arguments, **options | {"warmup": True})))


def describe(kernel):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "cubin").write_bytes(kernel.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", "cubin"]
        usage = subprocess.check_output(command, cwd=folder, text=True)
    ptx = kernel.asm["ptx"]
    before_wait, waits, _ = ptx.partition("griddepcontrol.wait")
    return {
        "name": kernel.name,
        "shared": kernel.metadata.shared,
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
        "products": sorted(
            set(re.findall(r"\b(?:wgmma\.mma_async|mma\.sync|tcgen05\.mma)\S*", ptx))
        ),
        "waits": bool(waits),
        "before_wait": sorted(set(re.findall(r"\b(ld|st|cp|prefetch)\.\S*global", before_wait))),
    }


def half(*shape):
    return torch.empty(shape, dtype=torch.bfloat16)


def scaled(rows, columns, blocks=1):
    return fp8.Scaled(torch.empty(rows, columns, dtype=fp8.FORMAT), torch.empty(blocks, rows).T)


def gemma_arguments(batch, tokens, width, mlp_width, in_fp8=False):
    rows, vector, matrix = batch * tokens, torch.empty(width), scaled if in_fp8 else half
    cache, residual = half(2, batch, 872, 256), torch.empty(rows, width)
    attending = half(rows, 2048), cache, None, torch.empty(batch, dtype=torch.int64)
    hidden = scaled(rows, mlp_width, mlp_width // 128) if in_fp8 else half(rows, mlp_width)
    closing, point = (residual, vector, vector, vector), torch.empty(batch, tokens, 32)
    forced = torch.empty(batch, dtype=torch.bool)
    step = EulerStep(1, 0.1, point, point, 1.0, True, point, forced, point)
    return {
        "project_qkv": (half(rows, width), half(2560, width), torch.empty(rows, 2, 128), cache),
        "attend": attending,
        "close_attention": (*attending, half(width, 2048), *closing),
        "close_branch": (half(rows, 2048), half(width, 2048), *closing),
        "gated_mlp": (half(rows, width), matrix(2 * mlp_width, width)),
        "close_mlp": (hidden, matrix(width, mlp_width), *closing),
        "norm": (residual, vector, None, torch.bfloat16),
        "embed_actions": (point, torch.empty(width, 32), vector, True),
        "project": (residual, torch.empty(width, width), vector),
        "euler_step": (point, point, step),
    }


def vision_arguments(batch, in_fp8=False):
    rows, matrix = batch * 768, scaled if in_fp8 else half
    normed, closing = half(rows, 1152), (half(1152), torch.empty(rows, 1152), *torch.empty(2, 1152))
    hidden = scaled(rows, 4352, 34) if in_fp8 else half(rows, 4352)
    return {
        "vision_qkv": (normed, half(3456, 1152), half(3456)),
        "vision_attend": (half(rows, 3456), 256, 16),
        "vision_close_branch": (normed, half(1152, 1152), *closing),
        "vision_mlp": (normed, matrix(4352, 1152), half(4352)),
        "vision_close_mlp": (hidden, matrix(1152, 4352), *closing),
    }


def kernels_of(choice, arguments):
    compiled.clear()
    for op, form in tiles.forms_in(choice).items():
        getattr(launch, op)(form, *arguments[op])
    return list(compiled)


triton.runtime.driver.set_active(AbsentDriver())
triton.JITFunction.run = compile_only
launch.can_overlap = lambda device: capability >= 90
torch.set_default_device("meta")
found = {}
for batch in batches:
    prefix = batch, 800, 2048, 16384
    tables = {
        tiles.for_vision: vision_arguments(batch),
        tiles.for_vision_mlp: vision_arguments(batch),
        tiles.for_prefix: gemma_arguments(*prefix),
        tiles.for_prefix_mlp: gemma_arguments(*prefix),
        tiles.for_expert: gemma_arguments(batch, 50, 1024, 4096),
    }
    if capability >= 89:
        tables[tiles.for_vision_fp8] = vision_arguments(batch, in_fp8=True)
        tables[tiles.for_prefix_fp8] = gemma_arguments(*prefix, in_fp8=True)
    for table, arguments in tables.items():
        candidates = table(batch)
        for op, options in candidates.items():
            if op == "prefetch":  # on the likeliest tiles
                choices = [{key: candidates[key][0] for key in options[-1]} | {op: options[-1]}]
            else:
                choices = [{op: option} for option in options if "ATTENTION" not in option]
            found[f"{table.__name__}({batch}) {op}"] = [kernels_of(c, arguments) for c in choices]
print(json.dumps(found))
