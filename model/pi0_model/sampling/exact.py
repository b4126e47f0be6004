"""Real-time chunking's `exact` mode: the velocity, and a gradient through the expert."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from pi0_model.network.gemma import Span
from pi0_model.network.ops import MASKED, Ops, visible_slots


class _SplitCache(NamedTuple):
    """One layer's. Apart, the prefix's keys and values need neither a copy nor a gradient."""

    suffix: Tensor  # [2, batch, suffix slots, head_dim], new in each step
    prefix: Tensor

    @property
    def dtype(self) -> torch.dtype:
        return self.prefix.dtype


class ExactGuidance:
    """For the steps of one batch of chunks. `span` covers the whole suffix."""

    def __init__(self, cache: Tensor, span: Span, heads: int, ops: Ops) -> None:
        _, _, batch, _, head_dim = cache.shape
        self._suffix_slots = len(span.rope) // batch
        self._cache = cache
        seen = visible_slots(cache.new_empty(0, heads * head_dim), cache[0], span.first, span.end)
        self._mask = torch.where(seen, 0, MASKED).to(cache.dtype)

        def project_qkv(normed: Tensor, weight: Tensor, rope: Tensor, layer: _SplitCache) -> Tensor:
            return ops.project_qkv(normed, weight, rope, layer.suffix)

        self._ops = replace(ops, project_qkv=project_qkv, attend=self._attend)

    def velocity_and_correction(
        self, velocity_at: Callable[..., Tensor], x: Tensor, time: float, target: Tensor,
        weights: Tensor,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        """The correction is the weighted error of the estimated actions, carried back to `x`."""
        slots = self._suffix_slots
        layers = [
            _SplitCache(layer.new_empty(layer[:, :, :slots].shape), layer[:, :, slots:])
            for layer in self._cache
        ]
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            velocity = velocity_at(layers, x, self._ops)
            estimate = torch.add(x, velocity, alpha=-time)
            error = weights[..., None] * (target - estimate.detach())
            (correction,) = torch.autograd.grad(estimate, x, error)
        return velocity.detach(), correction

    def _attend(self, queries: Tensor, layer: _SplitCache, *in_mask: Tensor | None) -> Tensor:
        _, batch, _, head_dim = layer.prefix.shape
        rows = (queries * head_dim**-0.5).view(batch, -1, head_dim)
        (suffix_keys, suffix_values), (prefix_keys, prefix_values) = layer
        scores = torch.cat([rows @ suffix_keys.mT, rows @ prefix_keys.mT], dim=-1) + self._mask
        on_suffix, on_prefix = scores.softmax(-1).split([part.shape[2] for part in layer], dim=-1)
        return torch.baddbmm(on_suffix @ suffix_values, on_prefix, prefix_values).view_as(queries)
