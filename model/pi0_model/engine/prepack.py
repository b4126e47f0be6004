"""Weights in oneDNN's blocked layout, which a CPU would otherwise rebuild for every product."""

from collections.abc import Iterator

import torch
from torch import nn

from pi0_model.network.model import Pi0


def can_prepack(device: torch.device, dtype: torch.dtype) -> bool:
    if device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return False
    return dtype == torch.float32 or bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())


def prepack(model: Pi0) -> None:
    """In place, since there is no room for two copies."""
    for layer in _block_layers(model):
        packed = torch.ops.mkldnn._reorder_linear_weight(layer.weight.to_dense(), 256)
        layer.weight = nn.Parameter(packed, requires_grad=False)


def unpack(model: Pi0) -> None:
    for layer in _block_layers(model):
        layer.weight = nn.Parameter(layer.weight.to_dense(), requires_grad=False)


def _block_layers(model: Pi0) -> Iterator[nn.Linear]:
    for tower in (model.vision, model.language, model.expert):
        yield from (layer for layer in tower.blocks.modules() if isinstance(layer, nn.Linear))
