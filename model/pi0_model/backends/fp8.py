"""The MLPs of SigLIP and the language model, three quarters of a chunk's work, in 8-bit floats.

Each row of a weight or of an MLP's input has a scale. The hidden values have one for each block of
a row in our kernels, and one for the whole row in torch's product. Scales are taken as the values
pass. So nothing is calibrated, and one robot's values never affect another's.
"""

import math
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pi0_model.backends.backend import Backend, Choice, Target, Tolerance
from pi0_model.errors import SetupError
from pi0_model.network import ops

FORMAT = torch.float8_e4m3fn
LARGEST = torch.finfo(FORMAT).max
LEAST_PEAK = 1e-12  # so that a row of zeros has a scale
_BLOCK = 128


class Fp8(Backend):
    converts_weights = True

    def __init__(self, emulates_kernels: bool = True) -> None:
        """A GPU takes torch's product from here. A CPU can emulate that, or our kernels."""
        self._emulates_kernels = emulates_kernels

    def tolerance(self, dtype: torch.dtype) -> Tolerance:
        return super().tolerance(dtype)._replace(activations=0.2)  # it has three bits of mantissa

    def require(self, target: Target) -> None:
        device, sizes = target.device, target.sizes.language
        if target.dtype != torch.bfloat16:
            raise SetupError("--fp8 goes with bfloat16, not with --dtype float32")
        if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 9):
            name = torch.cuda.get_device_name(device)
            raise SetupError(f"--fp8 needs an Ada or Hopper GPU, or a newer one; this is a {name}")
        if sizes.width % 16 or sizes.mlp_width % 16 or target.sizes.vision.width % 16:
            raise SetupError("--fp8 needs a model whose widths are multiples of 16")

    def weight(self, layer: str, plain: Tensor) -> object:
        if not layer.endswith((".gate_up", ".up", ".down")):
            return plain
        # As parameters, whose shapes the compiler takes as fixed.
        return Scaled(*(nn.Parameter(part, requires_grad=False) for part in quantized(plain)))

    def plain_weight(self, layer: str, converted: Any) -> Tensor:
        matrix: Tensor = converted.dequantized() if isinstance(converted, Scaled) else converted
        return matrix

    def ops(self, below: ops.Ops, target: Target, choice: Choice) -> ops.Ops:
        in_blocks = self._emulates_kernels and not target.on_gpu
        return replace(below, **_mlp_ops(in_blocks))


class Scaled(NamedTuple):
    values: Tensor  # [rows, columns]
    scales: Tensor  # [rows, blocks in a row], float32

    @property
    def dtype(self) -> torch.dtype:
        """Of the values that it stands for."""
        return torch.bfloat16

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    def dequantized(self) -> Tensor:
        blocks: Tensor = self.values.float().unflatten(1, (self.scales.shape[1], -1))
        return (blocks * self.scales[..., None]).flatten(1)


def block_width(width: int) -> int:
    return math.gcd(width, _BLOCK)


def quantized(x: Tensor, in_blocks: bool = False) -> Scaled:
    if in_blocks:
        values, scales = quantized(x.reshape(-1, block_width(x.shape[1])))
        return Scaled(values.view(x.shape), scales.view(len(x), -1))
    scales = x.abs().amax(-1, keepdim=True).float().clamp(min=LEAST_PEAK) / LARGEST
    return Scaled((x / scales).clamp(-LARGEST, LARGEST).to(FORMAT), scales)


def linear(x: Tensor | Scaled, weight: Scaled, bias: Tensor | None = None) -> Tensor:
    """With torch's product, which rounds its result to bfloat16."""
    x = x if isinstance(x, Scaled) else quantized(x)
    sums = _float32_linear(x, weight).to(x.dtype) if x.values.is_cpu else product(x, weight)
    return sums if bias is None else sums + bias


def product(x: Scaled, weight: Scaled) -> Tensor:
    return torch._scaled_mm(
        x.values, weight.values.T, x.scales, weight.scales.T, out_dtype=x.dtype, use_fast_accum=True
    )


def _float32_linear(x: Tensor | Scaled, weight: Scaled, bias: Tensor | None = None) -> Tensor:
    """As our kernels, but slower than bfloat16. It shows on a CPU what FP8 does to a policy."""
    x = x if isinstance(x, Scaled) else quantized(x)
    sums = F.linear(x.dequantized(), weight.values.float()) * weight.scales.T
    return sums if bias is None else sums + bias


@cache  # the same functions for every plan, so that each is compiled once
def _mlp_ops(in_blocks: bool) -> dict[str, Any]:
    multiply = _float32_linear if in_blocks else linear

    # The hidden values are quantised here, so that this compiles into one pass with the activation.
    def gated_mlp(normed: Tensor, weight: Any) -> Scaled:
        return quantized(ops.gated_mlp(normed, weight, multiply), in_blocks)

    def vision_mlp(normed: Tensor, weight: Any, bias: Tensor) -> Scaled:
        return quantized(ops.vision_mlp(normed, weight, bias, multiply), in_blocks)

    return {
        "gated_mlp": gated_mlp,
        "close_mlp": partial(ops.close_branch, linear=multiply),
        "vision_mlp": vision_mlp,
        "vision_close_mlp": partial(ops.vision_close_branch, linear=multiply),
    }
