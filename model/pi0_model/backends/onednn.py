"""The CPU's fast path: weights in oneDNN's blocked layout, and operations that suit it."""

import ctypes
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pi0_model.network import ops
from pi0_model.network.model import Model

_WIDE_HEAD = 128
_trim_heap = getattr(ctypes.CDLL(None), "malloc_trim", lambda _: None)  # glibc only


class _GateAndUp(NamedTuple):
    """Packed apart, so that the GELU and the multiplication fuse into the two products."""

    gate: Tensor
    up: Tensor


def is_available(device: torch.device, dtype: torch.dtype) -> bool:
    if device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return False
    return dtype == torch.float32 or bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())


def pack(*towers: nn.Module) -> None:
    """In place, since there is no room for two copies."""
    for name, layer in _layers(*towers):
        parts = _take_weight(layer).chunk(2 if name.endswith("gate_up") else 1)
        packed = [torch.ops.mkldnn._reorder_linear_weight(part, 256) for part in parts]
        vars(layer)["weight"] = _GateAndUp(*packed) if len(packed) == 2 else packed[0]
        del parts
        _trim_heap(0)  # the freed weights would otherwise stay resident: over 1 GiB at full size


def unpack(model: Model) -> None:
    for _, layer in _layers(*model.children()):
        if isinstance(layer.weight, _GateAndUp) or getattr(layer.weight, "is_mkldnn", False):
            layer.weight = nn.Parameter(_take_weight(layer), requires_grad=False)


def _layers(*towers: nn.Module) -> Iterator[tuple[str, nn.Linear]]:
    for tower in towers:
        for name, layer in tower.named_modules():
            if name.startswith("blocks.") and isinstance(layer, nn.Linear):
                yield name, layer


def _take_weight(layer: nn.Linear) -> Tensor:
    weight: Tensor | _GateAndUp = layer.weight
    del layer.weight
    if isinstance(weight, _GateAndUp):
        return torch.cat([weight.gate.to_dense(), weight.up.to_dense()])
    return weight.to_dense()


def _gated_mlp(normed: Tensor, weight: _GateAndUp) -> Tensor:
    gate = ops.gelu_linear(normed, weight.gate)
    hidden: Tensor = torch.ops.mkldnn._linear_pointwise.binary(normed, gate, weight.up, None, "mul")
    return hidden


def attend(queries: Tensor, cache: Tensor, first: Tensor | None, end: Tensor) -> Tensor:
    """Fused attention wins on narrow heads; on wide ones, its products are slower than oneDNN's."""
    _, batch, _, head_dim = cache.shape
    if head_dim >= _WIDE_HEAD:
        return ops.attend(queries, cache, first, end)
    rows, seen = queries.view(batch, 1, -1, head_dim), ops.visible_slots(queries, cache, first, end)
    attended = F.scaled_dot_product_attention(
        rows, cache[0, :, None], cache[1, :, None], seen[:, None]
    )
    return attended.reshape_as(queries)


OPS = ops.Ops(attend=attend, gated_mlp=_gated_mlp)
