"""A block's operations, as oneDNN's 8-bit products with elementwise steps between them."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from pi0_model.backends import onednn
from pi0_model.backends.backend import Backend, Choice, Target, Tolerance
from pi0_model.backends.compiled import Compiled, compile_function
from pi0_model.backends.int8.processor import require_fast_and_exact
from pi0_model.backends.int8.products import (
    Packed,
    Scaled,
    packed,
    product,
    rescaled,
    rotated,
    rounded,
    unpacked,
)
from pi0_model.errors import SetupError
from pi0_model.network import ops

# Gemma's MLP runs in slices of this many hidden columns. A slice stays in the cache, and has its
# own scales, so that an outlier coarsens only one.
_SLICE = 4096

_Result = TypeVar("_Result")


class Int8(Backend):
    converts_weights = True

    def __init__(self, fused: bool) -> None:
        """If `fused`, each elementwise step is compiled, for any number of rows at once."""
        self._fused = fused

    def suits(self, target: Target) -> bool:
        return not (self._fused and self.diagnose(target))

    def require(self, target: Target) -> None:
        if target.on_gpu:
            raise SetupError("--int8 is for a CPU. On a GPU use --fp8, or else pass --device cpu")
        require_fast_and_exact(target.dtype)

    def diagnose(self, target: Target) -> str | None:
        return Compiled().diagnose(target) if self._fused else None

    def tolerance(self, dtype: torch.dtype) -> Tolerance:
        return Tolerance(activations=0.2, velocity=0.04)

    def weight(self, layer: str, plain: Tensor) -> object:
        if layer == "head":  # rounding it would change which token is chosen
            return onednn.packed(plain)
        if layer.endswith(".gate_up"):
            gates, ups = (half.split(_SLICE) for half in plain.chunk(2))
            return [_GateAndUp(*map(packed, pair)) for pair in zip(gates, ups, strict=True)]
        if layer.endswith(".down") and not layer.startswith("vision."):
            return [packed(columns) for columns in plain.split(_SLICE, dim=1)]
        return packed(plain)

    def plain_weight(self, layer: str, converted: Any) -> Tensor:
        if layer.endswith(".gate_up"):
            gates, ups = zip(*converted, strict=True)
            return torch.cat([unpacked(part) for part in (*gates, *ups)])
        slices = converted if isinstance(converted, list) else [converted]
        return torch.cat([unpacked(columns) for columns in slices], dim=1)

    def ops(self, below: ops.Ops, target: Target, choice: Choice) -> ops.Ops:
        own = _Operations(target.dtype, compile_function if self._fused else lambda step: step)
        return replace(
            onednn.OneDnn().ops(below, target, choice),  # for what is not rounded
            project_qkv=own.project_qkv,
            gated_mlp=own.gated_mlp,
            close_branch=own.close_branch,
            close_mlp=own.close_mlp,
            vision_qkv=own.vision_qkv,
            vision_mlp=own.vision_mlp,
            vision_close_branch=own.vision_close_branch,
        )


class _GateAndUp(NamedTuple):
    gate: Packed
    up: Packed


class _Operations:
    """Stand-ins for those of `network.ops`. `fuse` is applied to each elementwise step."""

    def __init__(self, dtype: torch.dtype, fuse: Callable[[Any], Callable[..., Any]]) -> None:
        self._dtype, self._fuse = dtype, fuse

    def project_qkv(self, normed: Tensor, weight: Packed, rope: Tensor, cache: Tensor) -> Any:
        return self._fuse(_after_qkv)(self._linear(normed, weight), rope, cache)

    def gated_mlp(self, normed: Tensor, slices: list[_GateAndUp]) -> list[Scaled]:
        rows, hidden = self._quantized(normed), []
        for weights in slices:
            gate, up = (product(rows, weight, self._dtype) for weight in weights)
            hidden.append(self._quantized(self._fuse(_gated)(gate, up)))
        return hidden

    def close_branch(self, branch: Tensor, weight: Packed, *closing: Tensor | None) -> Any:
        return self.close_mlp([self._quantized(branch)], [weight], *closing)

    def close_mlp(self, hidden: list[Scaled], slices: list[Packed], *closing: Tensor | None) -> Any:
        parts = [product(*pair, self._dtype) for pair in zip(hidden, slices, strict=True)]
        return self._fuse(_after_branch)(parts, *closing)

    def vision_qkv(self, normed: Tensor, weight: Packed, bias: Tensor) -> Any:
        return self._fuse(_with_bias)(self._linear(normed, weight), bias)

    def vision_mlp(self, normed: Tensor, weight: Packed, bias: Tensor) -> Any:
        return self._fuse(_after_vision_up)(self._linear(normed, weight), bias)

    def vision_close_branch(self, branch: Tensor, weight: Packed, *closing: Tensor) -> Any:
        return self._fuse(_after_vision_branch)(self._linear(branch, weight), *closing)

    def _quantized(self, x: Tensor) -> Scaled:
        rows: Scaled = self._fuse(rounded)(rotated(x))
        return rows

    def _linear(self, x: Tensor, weight: Packed) -> Scaled:
        return product(self._quantized(x), weight, self._dtype)


def _after_qkv(heads: Scaled, rope: Tensor, cache: Tensor) -> Tensor:
    return _after_product(ops.project_qkv, rescaled(heads), rope, cache)


def _gated(gate: Scaled, up: Scaled) -> Tensor:
    return _gelu(rescaled(gate)).mul_(rescaled(up))


def _after_branch(parts: list[Scaled], *closing: Tensor | None) -> tuple[Tensor, Tensor]:
    update = functools.reduce(torch.add, map(rescaled, parts))
    return _after_product(ops.close_branch, update, *closing)


def _with_bias(x: Scaled, bias: Tensor) -> Tensor:
    return rescaled(x).add_(bias)


def _after_vision_up(hidden: Scaled, bias: Tensor) -> Tensor:
    return _gelu(_with_bias(hidden, bias))


def _after_vision_branch(update: Scaled, bias: Tensor, *closing: Tensor) -> tuple[Tensor, Tensor]:
    return _after_product(ops.vision_close_branch, _with_bias(update, bias), None, *closing)


def _after_product(operation: Callable[..., _Result], result: Tensor, *rest: object) -> _Result:
    """What is left of a plain operation, given the `result` of its matrix product."""
    return operation(result, None, *rest, linear=lambda *_: result)


def _gelu(x: Tensor) -> Tensor:
    """Not the network's tanh form, which takes torch five times as long. They are 5e-4 apart."""
    return F.gelu(x)
