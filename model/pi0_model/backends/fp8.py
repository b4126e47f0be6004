"""The language model's MLPs, nine tenths of the prefix's work, in 8-bit floats.

Every row has its own scale, taken as it passes. So nothing is calibrated, and one robot's values
never affect another's.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pi0_model.backends.backend import Backend, Choice, Target, Tolerance
from pi0_model.errors import SetupError
from pi0_model.network import ops

_FORMAT = torch.float8_e4m3fn
_LARGEST = torch.finfo(_FORMAT).max


class Fp8(Backend):
    converts_weights = True

    def tolerance(self, dtype: torch.dtype) -> Tolerance:
        return super().tolerance(dtype)._replace(activations=0.2)  # it has three bits of mantissa

    def require(self, target: Target) -> None:
        device, sizes = target.device, target.sizes.language
        if target.dtype != torch.bfloat16:
            raise SetupError("--fp8 goes with bfloat16, not with --dtype float32")
        if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 9):
            name = torch.cuda.get_device_name(device)
            raise SetupError(f"--fp8 needs an Ada or Hopper GPU, or a newer one; this is a {name}")
        if sizes.width % 16 or sizes.mlp_width % 16:
            raise SetupError("--fp8 needs a language model whose widths are multiples of 16")

    def weight(self, layer: str, plain: Tensor) -> object:
        if not layer.endswith((".gate_up", ".down")):
            return plain
        # As parameters, whose shapes the compiler takes as fixed.
        return Scaled(*(nn.Parameter(part, requires_grad=False) for part in quantized(plain)))

    def ops(self, below: ops.Ops, target: Target, choice: Choice) -> ops.Ops:
        return replace(below, gated_mlp=_gated_mlp, close_mlp=_close_mlp)


class Scaled(NamedTuple):
    values: Tensor  # [rows, columns]
    scales: Tensor  # [rows, 1], float32

    @property
    def dtype(self) -> torch.dtype:
        """Of the values that it stands for."""
        return torch.bfloat16


def quantized(x: Tensor) -> Scaled:
    scales = x.abs().amax(-1, keepdim=True).float().clamp(min=1e-12) / _LARGEST
    return Scaled((x / scales).clamp(-_LARGEST, _LARGEST).to(_FORMAT), scales)


def linear(x: Tensor | Scaled, weight: Scaled) -> Tensor:
    x = x if isinstance(x, Scaled) else quantized(x)
    return _emulated_product(x, weight) if x.values.is_cpu else product(x, weight)


def _gated_mlp(normed: Tensor, weight: Any) -> Scaled:
    # Quantised here for the second half, so that it compiles into one pass with the activation.
    return quantized(ops.gated_mlp(normed, weight, linear))


def _close_mlp(*arguments: Any) -> tuple[Tensor, Tensor]:
    return ops.close_branch(*arguments, linear=linear)  # type: ignore[misc]


def product(x: Scaled, weight: Scaled) -> Tensor:
    return torch._scaled_mm(
        x.values, weight.values.T, x.scales, weight.scales.T, out_dtype=x.dtype, use_fast_accum=True
    )


def _emulated_product(x: Scaled, weight: Scaled) -> Tensor:
    """Slower than bfloat16. It shows on a CPU what FP8 does to a policy."""
    sums = F.linear(x.values.to(x.dtype), weight.values.to(x.dtype))
    return (sums * x.scales * weight.scales.T).to(x.dtype)
