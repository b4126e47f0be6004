"""torch.compile, applied from outside to one operation at a time.

Widths are static and row counts dynamic, so a few compilations serve every layer and bucket.
"""

import functools
import os
import shutil
import sys
import sysconfig
import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from pi0_model.backends import onednn
from pi0_model.backends.backend import Backend, Choice, Target
from pi0_model.network.ops import Ops

# Gemma's attention is left out: each device has a better stand-in for it. SigLIP's attention and
# its projection are one library call each.
_COMPILED = (
    *("project_qkv", "gated_mlp", "close_branch", "close_mlp"),
    *("vision_mlp", "vision_close_branch", "vision_close_mlp"),
)


class Compiled(Backend):
    compiles = True

    def ops(self, below: Ops, target: Target, choice: Choice) -> Ops:
        compiled = {
            name: compile_function(op) for name in _COMPILED if (op := getattr(below, name))
        }
        attend = below.attend if target.on_gpu else onednn.attend
        return replace(below, attend=attend, **compiled)

    def diagnose(self, target: Target) -> str | None:
        # Triton builds its launchers in C, and Inductor a CPU's code in C++.
        language, variable, usual = (
            ("C", "CC", ["gcc", "clang"]) if target.on_gpu else ("C++", "CXX", ["g++"])
        )
        compilers = [os.environ[variable]] if variable in os.environ else usual
        missing = []
        if not any(map(shutil.which, compilers)):
            missing.append(f"{language} compiler")
        if not Path(sysconfig.get_path("include"), "Python.h").exists():
            missing.append("Python.h")
        if not missing:
            return None
        python = f"python{sys.version_info.major}.{sys.version_info.minor}"
        return (
            f"there is no {' and no '.join(missing)}: run `apt install g++ {python}-dev` "
            f"or `dnf install gcc-c++ {python}-devel`"
        )


@functools.cache
def compile_function(function: Callable[..., Any]) -> Callable[..., Any]:
    configure()

    def with_static_widths(*arguments: Any) -> Any:
        for argument in tree_leaves(arguments):
            if isinstance(argument, torch.Tensor) and argument.is_floating_point():
                torch._dynamo.mark_static(argument, argument.ndim - 1)
        return function(*arguments)

    # Inductor's own CUDA graphs stay off: they assert when they are not on the main thread.
    compiled = torch.compile(with_static_widths, fullgraph=True, dynamic=True)
    # Dynamo would compile once more for a view, and guard on what it is a view of.
    return lambda *arguments: compiled(
        *(
            a.detach() if type(a) is torch.Tensor and not torch.is_grad_enabled() else a
            for a in arguments
        )
    )


def configure() -> None:
    """Each thread that compiles needs this, since torch keeps these settings by thread."""
    # Imported here, since they take seconds that an eager server need not wait.
    from torch._dynamo import config as dynamo
    from torch._inductor import config as inductor
    from torch._inductor.runtime.cache_dir_utils import triton_cache_dir
    from torch.fx.experimental import _config as shapes

    dynamo.recompile_limit = 256  # all compiled functions share one code object, and so one limit
    dynamo.specialize_int = dynamo.specialize_float = True
    shapes.use_duck_shape = False  # sizes that happen to be equal in one bucket differ in the next
    # Else it builds a test program for each vector instruction set, which doubles a CPU's start.
    inductor.cpp.vec_isa_ok = True
    # Inductor sets this only on a cache miss, so a second start would not find our own kernels.
    os.environ.setdefault("TRITON_CACHE_DIR", triton_cache_dir(0))
    warnings.filterwarnings("ignore", "TensorFloat32 tensor cores")  # float32 means float32 here
