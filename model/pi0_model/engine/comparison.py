"""How far apart two traces are, in quantities that rounding moves only a little."""

import math

import torch
from torch import Tensor

from pi0_model.backends.backend import Tolerance
from pi0_model.sampling.passes import Features, Trace

_USUAL_NOISE = 1e-2  # in a vision tower that does not magnify its roundings
_MOST_MAGNIFICATION = 4  # past this, another image's features could pass


def differences(actual: Trace, expected: Trace, steps: int | None = None) -> Tolerance:
    """The least tolerance that `actual` meets. `steps` is given if it was cut short."""
    error = actual.cache.float() - expected.cache.float()
    by_layer = _relative(error.flatten(2), expected.cache.flatten(2))
    # Beside the images, the text is too small a share of a layer for a wrong prompt to show.
    last_token = _relative(error[0, :, -1], expected.cache[0, :, -1])
    activations = max(by_layer, last_token, _features_error(actual.features, expected.features))
    if not expected.output.is_floating_point():  # token ids
        hidden = _relative(actual.states - expected.states, expected.states)
        same_ids = torch.equal(actual.output, expected.output)
        return Tolerance(max(activations, hidden) if same_ids else math.inf, 0.0)
    points, wanted = actual.states, expected.states
    if steps is None:  # the last point counts as the caller gets it
        points = torch.cat([points[:-1], actual.output[None].to(points.device)])
    else:
        points, wanted = points[: steps + 1], wanted[: steps + 1]
    # Each step began at the same point in both, so where they end differs by its velocity alone.
    return Tolerance(
        activations, _relative((points - wanted).flatten(), wanted.diff(dim=0).flatten())
    )


def excess(found: Tolerance, allowed: Tolerance) -> str | None:
    """In words, what is beyond its tolerance."""
    for what, error, limit in zip(Tolerance._fields, found, allowed, strict=True):
        if error > limit:
            return f"by {error:.1e} in its {what}, where {limit:.0e} is allowed"
    return None


def _features_error(actual: Features, expected: Features) -> float:
    """The worst image's, less the share that the tower's own magnification explains."""
    magnification = (expected.noise / _USUAL_NOISE).nan_to_num(1).clamp(1, _MOST_MAGNIFICATION)
    error = (actual.values.float() - expected.values).flatten(1) / magnification[:, None]
    return _relative(error, expected.values.flatten(1))


def _relative(error: Tensor, size: Tensor) -> float:
    """The worst row's L2 norm, as a share of that row of `size`."""
    shares = error.norm(dim=-1) / size.float().norm(dim=-1).clamp(min=1e-30)
    return float(shares.nan_to_num(math.inf, math.inf).max())
