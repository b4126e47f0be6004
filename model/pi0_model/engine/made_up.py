"""Made-up observations, for warming up and for comparing one path with another."""

from dataclasses import replace

import numpy as np

from pi0_model.network.sizes import ModelSizes
from pi0_model.recipe import Recipe
from pi0_model.transforms import Image, ModelInput
from pi0_model.transforms.rtc import make_guide


def made_up_input(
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
    frames[list(recipe.black_slots)] = 0
    return ModelInput(
        images=tuple(Image(np.ascontiguousarray(f), side, recipe.image_border) for f in frames),
        tokens=random.integers(1, sizes.vocabulary, tokens),  # 0 is its stop token
        state=random.standard_normal(sizes.state_width, np.float32),
        noise=random.standard_normal((recipe.action_horizon, sizes.action_width), np.float32),
        anchor=np.zeros(recipe.state_dim, np.float32),
    )


def with_guide(item: ModelInput) -> ModelInput:
    """As if part of an earlier chunk were left, so that real-time chunking runs too."""
    horizon, width = item.noise.shape
    weights = np.ones(horizon // 8, np.float32)
    return replace(item, guide=make_guide(item.noise[::-1], weights, horizon, width))
