"""Filling a model from stored tensors, one at a time, straight to its device and dtype."""

import hashlib
import logging
import re
from collections.abc import Mapping

import torch

from pi0_model.checkpoint.layout import StoredTensor, parts_by_parameter
from pi0_model.errors import SetupError
from pi0_model.network.model import Pi0
from pi0_model.network.sizes import ModelSizes

log = logging.getLogger(__name__)

# The large matrix products. Norms and the patch, state, time and action layers stay float32.
_IN_COMPUTE_DTYPE = re.compile(r"embedding|\.blocks\.|\.last_kv\.|\.projector\.")
_DIGEST_SAMPLES = 4096  # per tensor: training moves nearly every value of a tensor that it trains


def build_model(
    sizes: ModelSizes,
    tensors: Mapping[str, StoredTensor],
    device: torch.device,
    dtype: torch.dtype,
) -> tuple[Pi0, bytes]:
    """Return the model, and a digest of its stored weights that no device or dtype changes."""
    with torch.device("meta"):
        model = Pi0(sizes)
    digest = hashlib.sha256()
    parameters = {}
    total, loaded = sum(p.numel() for p in model.parameters()), 0
    for name, parts in parts_by_parameter(sizes).items():
        stored = [tensors[part.name] for part in parts]
        parameter = parameters[name] = torch.empty(
            model.get_parameter(name).shape,
            dtype=dtype if _IN_COMPUTE_DTYPE.search(name) else torch.float32,
            device=device,
        )
        for part, rows in zip(stored, parameter.split([t.shape[0] for t in stored]), strict=True):
            values = part.read()
            rows.copy_(values)
            if not values.is_meta:
                if not all(
                    extreme.isfinite() for extreme in (values if rows.is_meta else rows).aminmax()
                ):
                    raise SetupError(f"tensor {part.name} holds values that are not finite")
                sample = values.flatten()[:: values.numel() // _DIGEST_SAMPLES | 1]
                digest.update(sample.float().cpu().numpy().tobytes())
        before, loaded = loaded, loaded + parameter.numel()
        if 4 * loaded // total > 4 * before // total:
            log.info("loading weights: %d%%", 100 * loaded // total)
    model.load_state_dict(parameters, strict=True, assign=True)
    return model.requires_grad_(False).eval(), digest.digest()
