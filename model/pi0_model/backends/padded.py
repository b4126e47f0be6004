"""SigLIP's MLP, widened with zeros from 4304 to a whole number of tiles. The result is the same."""

import torch.nn.functional as F
from torch import Tensor, nn

from pi0_model.backends.backend import Backend

_MULTIPLE = 128


class Padded(Backend):
    converts_weights = True

    def weight(self, layer: str, plain: Tensor) -> object:
        if layer.endswith(".down"):
            return _padded(plain, dim=1)
        return _padded(plain, dim=0) if layer.endswith(".up") else plain

    def bias(self, layer: str, plain: Tensor) -> Tensor:
        return _padded(plain, dim=0) if layer.endswith(".up") else plain


def _padded(x: Tensor, dim: int) -> Tensor:
    later_dims = (0, 0) * (x.ndim - 1 - dim)
    # As a parameter, whose shape the compiler takes as fixed.
    return nn.Parameter(F.pad(x, (*later_dims, 0, -x.shape[dim] % _MULTIPLE)), requires_grad=False)
