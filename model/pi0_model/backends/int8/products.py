"""The arithmetic of one product: rotate, round, multiply, rescale.

Rotating both sides leaves a product as it was, but spreads an outlier over a group of columns, so
that the other values keep their precision. Every row then has its own scale, taken as it passes.
So nothing is calibrated, and one robot's values never affect another's.
"""

import functools
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pi0_model.backends import onednn

_GROUP = 64  # columns that are rotated together
_LARGEST = 127
# oneDNN's fast kernels take only unsigned activations, so this stands for zero.
_ZERO = 128


class Scaled(NamedTuple):
    """A matrix whose rows are still to be multiplied by their scales."""

    values: Tensor  # [rows, columns]
    scales: Tensor  # [rows, 1]


class Packed(NamedTuple):
    """A layer's matrix: rotated, rounded, and in oneDNN's blocked layout."""

    values: Tensor
    scales: Tensor  # [outputs], float32


def rotated(x: Tensor) -> Tensor:
    """Padded with zeros to whole groups."""
    if missing := -x.shape[1] % _GROUP:
        x = F.pad(x, (0, missing))
    return onednn.linear(x.reshape(-1, _GROUP), _rotation(x.dtype)).view(x.shape)


def rounded(x: Tensor) -> Scaled:
    """To unsigned bytes. A row that is not finite gets a scale that is not, and so stays so."""
    scales = x.abs().amax(-1, keepdim=True).float().clamp(min=1e-30) / _LARGEST
    steps = x.to(torch.float32, copy=True).mul_(1 / scales)
    return Scaled(steps.add_(_ZERO + 0.5).to(torch.uint8), scales)  # the conversion truncates


def packed(weight: Tensor) -> Packed:
    values, scales = rounded(rotated(weight))
    signed = values.sub_(_ZERO).view(torch.int8)
    return Packed(torch.ops.onednn.qlinear_prepack(signed, [256, signed.shape[1]]), scales[:, 0])


def unpacked(weight: Packed) -> Tensor:
    """In float32, with its rounding and its padding. The rotation is its own inverse."""
    return rotated((weight.values.to_dense().T * weight.scales[:, None]).contiguous())


def product(x: Scaled, weight: Packed, dtype: torch.dtype) -> Scaled:
    """oneDNN applies the weight's scales, but has no way to take one for each row of `x`."""
    sums = torch.ops.onednn.qlinear_pointwise(
        x.values, 1.0, _ZERO,
        weight.values, weight.scales, torch.zeros(1, dtype=torch.int64),
        None, 1.0, 0, dtype, "none", [], "",  # no bias, rounding or activation after it
    )  # fmt: skip
    return Scaled(sums, x.scales)


def rescaled(x: Scaled) -> Tensor:
    return x.values * x.scales.to(x.values.dtype)


@functools.cache
def _rotation(dtype: torch.dtype) -> Tensor:
    """A Hadamard matrix whose rows have equal sums. The usual one turns a mean into an outlier."""
    four = (torch.ones(4, 4) - 2 * torch.eye(4)) / 2
    return onednn.packed(torch.kron(four, torch.kron(four, four)).to(dtype))
