"""Matrix products in 8-bit floats.

Every row has its own scale, taken as it passes. So nothing is calibrated, and one robot's values
never affect another's.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

_FORMAT = torch.float8_e4m3fn
_LARGEST = torch.finfo(_FORMAT).max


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


def product(x: Scaled, weight: Scaled) -> Tensor:
    return torch._scaled_mm(
        x.values, weight.values.T, x.scales, weight.scales.T, out_dtype=x.dtype, use_fast_accum=True
    )


def _emulated_product(x: Scaled, weight: Scaled) -> Tensor:
    """Slower than bfloat16. It shows on a CPU what FP8 does to a policy."""
    sums = F.linear(x.values.to(x.dtype), weight.values.to(x.dtype))
    return (sums * x.scales * weight.scales.T).to(x.dtype)
