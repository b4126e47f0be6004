"""Made-up observations, for warming up and for comparing one path with another."""

from dataclasses import replace

import numpy as np

from pi0_model.engine.buckets import Bucket
from pi0_model.network.sizes import ModelSizes
from pi0_model.recipe import Recipe
from pi0_model.transforms import Image, ModelInput
from pi0_model.transforms.normalization import Floats
from pi0_model.transforms.rtc import make_guide

_FORCED = (5, 9, 4, 8, 3)  # so that no near tie sends two paths apart


def make_probe(
    recipe: Recipe, sizes: ModelSizes, cameras: int, tokens: int, seed: int = 0
) -> ModelInput:
    random = np.random.default_rng([cameras, tokens, seed])
    side = recipe.image_size
    # Blocks of colour with grain: neither blank nor pure static, which cameras never send.
    blocks = random.integers(0, 224, (cameras, 7, 7, 3), np.uint8)
    grid = np.arange(side) * 7 // side
    frames = blocks[:, grid][:, :, grid] + random.integers(
        0, 32, (cameras, side, side, 3), np.uint8
    )
    return ModelInput(
        images=tuple(Image(np.ascontiguousarray(f), side, recipe.image_border) for f in frames),
        tokens=random.integers(0, sizes.vocabulary, tokens),
        state=random.standard_normal(sizes.state_width, np.float32),
        noise=random.standard_normal((recipe.action_horizon, sizes.action_width), np.float32),
        anchor=np.zeros(recipe.state_dim, np.float32),
    )


def probe_for(recipe: Recipe, sizes: ModelSizes, bucket: Bucket) -> ModelInput:
    """One that leaves some padding in its bucket, and has a guide, so that both are checked."""
    probe = make_probe(recipe, sizes, bucket.cameras, bucket.text - 3)
    if sizes.kind == "pi0_fast":
        return replace(probe, forced_tokens=_FORCED, stop_token=_FORCED[-1])
    guided = np.ones(recipe.action_horizon // 8, np.float32)
    return replace(probe, guide=make_guide(probe.noise[::-1], guided, *probe.noise.shape))


def relative_error(actual: Floats, expected: Floats) -> float:
    error = np.linalg.norm(actual - expected) / max(float(np.linalg.norm(expected)), 1e-30)
    return float(np.nan_to_num(error, nan=np.inf))
