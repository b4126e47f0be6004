"""Filling a model from stored tensors, one at a time, straight to its device and dtype."""

import hashlib
import logging
import re
from collections.abc import Mapping

import torch

from pi0_model.checkpoint.layout import parts_by_parameter
from pi0_model.checkpoint.stored import StoredTensor
from pi0_model.errors import SetupError
from pi0_model.network.model import Model, Pi0, Pi0Fast
from pi0_model.network.sizes import ModelSizes

log = logging.getLogger(__name__)

# The large matrix products. Norms and the patch, state, time and action layers stay float32.
_IN_COMPUTE_DTYPE = re.compile(r"embedding|^head|\.blocks\.|\.last_kv\.|\.projector\.")
_DIGEST_SAMPLES = 4096  # per tensor: training moves nearly every value of a tensor that it trains


def build_model(
    sizes: ModelSizes,
    tensors: Mapping[str, StoredTensor],
    device: torch.device,
    dtype: torch.dtype,
) -> tuple[Model, bytes]:
    """Return the model, and a digest of its stored weights that no device or dtype changes."""
    with torch.device("meta"):
        model = Pi0Fast(sizes) if sizes.kind == "pi0_fast" else Pi0(sizes)
    parameters, work = {}, []
    for name, parts in parts_by_parameter(sizes).items():
        # On a CPU this takes memory only as it is filled.
        parameter = parameters[name] = torch.empty(
            model.get_parameter(name).shape,
            dtype=dtype if _IN_COMPUTE_DTYPE.search(name) else torch.float32,
            device=device,
        )
        stored = [tensors[part.name] for part in parts]
        for tensor, rows in zip(stored, parameter.split([t.shape[0] for t in stored]), strict=True):
            work += [(tensor.name, piece, piece.place(rows)) for piece in tensor.pieces]

    samples = [b""] * len(work)
    total, loaded = sum(p.numel() for p in parameters.values()), 0
    for index in sorted(range(len(work)), key=lambda index: work[index][1].order):
        name, piece, place = work[index]
        samples[index] = _fill(place, piece.read(), name)
        before, loaded = loaded, loaded + place.numel()
        if 4 * loaded // total > 4 * before // total:
            log.info("loading weights: %d%%", 100 * loaded // total)
    model.load_state_dict(parameters, strict=True, assign=True)
    return model.requires_grad_(False).eval(), hashlib.sha256(b"".join(samples)).digest()


def _fill(place: torch.Tensor, values: torch.Tensor, name: str) -> bytes:
    """Return a sample of the values."""
    place.copy_(values)
    if values.is_meta:
        return b""
    if not all(extreme.isfinite() for extreme in (place if place.is_cuda else values).aminmax()):
        raise SetupError(f"tensor {name} holds values that are not finite")
    sample = values.flatten()[:: values.numel() // _DIGEST_SAMPLES | 1]
    return sample.float().cpu().numpy().tobytes()
