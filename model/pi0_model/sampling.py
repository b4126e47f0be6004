"""From an observation to an action chunk, in three stages: vision, prefix, denoise.

The stages share one key/value cache, whose slots are

    [ actions | state (π0 only) | cameras, text | padding ]

Each kind of token sees its own kind and all to its right. So a stage writes at the start of its
view of the cache, and a mask is just a range of slots. No stage reads a value on the host.
"""

import numpy as np
import torch
from torch import Tensor

from pi0_model.network.gemma import Span, rope_frequencies, rope_table
from pi0_model.network.model import Pi0, embed_time
from pi0_model.network.ops import PLAIN, Ops, rms_norm
from pi0_model.network.siglip import RunVisionBlock, VisionBlock
from pi0_model.normalization import Floats
from pi0_model.recipe import Recipe
from pi0_model.transforms import ModelInput


class Sampler:
    @torch.no_grad()
    def __init__(self, model: Pi0, recipe: Recipe) -> None:
        self.model = model
        self.device, self.dtype = model.embedding.device, model.embedding.dtype
        self.horizon = recipe.action_horizon
        self.suffix_slots = self.horizon + (model.state_in is not None)
        frequency_dtype = torch.bfloat16 if recipe.rope_frequencies == "bfloat16" else torch.float32
        frequencies = rope_frequencies(model.sizes.language.head_dim, frequency_dtype)
        self._frequencies = frequencies.to(self.device)
        self._language_norms = model.language.modulations()
        width, periods = model.sizes.expert.width, (recipe.min_period, recipe.max_period)
        self.steps = [
            model.condition_on(
                embed_time(1 - i / recipe.num_steps, width, *periods).to(self.device)
            )
            for i in range(recipe.num_steps)
        ]

    def new_cache(self, batch: int, slots: int) -> Tensor:
        sizes = self.model.sizes.language
        shape = (sizes.depth, 2, batch, slots, sizes.head_dim)
        return torch.zeros(shape, dtype=self.dtype, device=self.device)

    def encode_images(
        self, pixels: Tensor, run_block: RunVisionBlock = VisionBlock.forward
    ) -> Tensor:
        """[images, side, side, 3] in 0..255 to [images * tokens, width]."""
        features: Tensor = self.model.vision(pixels / 127.5 - 1, run_block)
        return features

    def fill_prefix(self, tokens: Tensor, lengths: Tensor, cache: Tensor, ops: Ops = PLAIN) -> None:
        """Cache the keys and values of embedded `tokens` [batch, length, width]."""
        batch, length, _ = tokens.shape
        positions = torch.arange(length, device=self.device)
        rope = rope_table(positions.expand(batch, -1), self._frequencies)
        span = Span(rope, None, lengths)
        prefix = cache[..., self.suffix_slots :, :]
        # Masked slots still meet a weight of zero, which an earlier request's NaN would survive.
        prefix[..., length:, :].zero_()
        self.model.language(
            tokens.flatten(0, 1), self._language_norms, prefix[..., :length, :], span, ops
        )

    def denoise(
        self,
        noise: Tensor,
        state: Tensor,
        lengths: Tensor,
        cache: Tensor,
        ops: Ops = PLAIN,
        steps: int | None = None,
    ) -> Tensor:
        """Euler steps from `noise` [batch, horizon, action width] to normalised actions.

        `steps` stops early, for timing.
        """
        model, horizon = self.model, self.horizon
        slot = torch.arange(self.suffix_slots, device=self.device)
        # The state token is last among the suffix's slots, but first in position.
        positions = lengths[:, None] + (slot + self.suffix_slots - horizon) % self.suffix_slots
        whole_suffix = Span(
            rope_table(positions, self._frequencies),
            first=(slot >= horizon) * horizon,
            end=lengths + self.suffix_slots,
        )
        actions_only = Span(
            rope_table(positions[:, :horizon], self._frequencies), None, whole_suffix.end
        )
        x = noise
        for i, time in enumerate(self.steps[:steps]):
            tokens, span = model.embed_actions(x, time), actions_only
            if i == 0 and model.state_in is not None:
                # It never sees the actions, so its keys and values hold for the later steps.
                tokens = torch.cat([tokens, model.state_in(state)[:, None]], dim=1)
                span = whole_suffix
            hidden = model.expert(tokens.flatten(0, 1), time.norms, cache, span, ops)
            hidden = rms_norm(hidden, time.norms[-1].scale, time.norms[-1].shift)
            velocity = model.action_out(hidden).unflatten(0, tokens.shape[:2])[:, :horizon]
            x = torch.add(x, velocity, alpha=-1 / len(self.steps))
        return x

    @torch.no_grad()
    def sample(self, item: ModelInput) -> Floats:
        """The plain path, which the engine must agree with: eager, unpadded, one observation."""
        pixels = np.empty((len(item.images), *item.images[0].canvas_shape), np.float32)
        for image, canvas in zip(item.images, pixels, strict=True):
            image.paint(canvas)
        images, text, noise, state = (
            torch.tensor(array, device=self.device)
            for array in (pixels, item.tokens, item.noise, item.state)
        )
        tokens = torch.cat([self.encode_images(images).float(), self.model.embed_text(text)])
        lengths = torch.tensor([len(tokens)], device=self.device)
        cache = self.new_cache(1, self.suffix_slots + len(tokens))
        self.fill_prefix(tokens[None], lengths, cache)
        return self.denoise(noise[None], state[None], lengths, cache)[0].cpu().numpy()
