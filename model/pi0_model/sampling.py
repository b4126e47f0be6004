"""From an observation to an action chunk, in three stages: vision, prefix, denoise.

The stages share one key/value cache, whose slots are

    [ actions | state (π0 only) | cameras, text | padding ]

Each kind of token sees its own kind and all to its right. So a stage writes at the start of its
view of the cache, and a mask is just a range of slots. No stage reads a value on the host.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pi0_model.network.gemma import Span, rope_frequencies, rope_table
from pi0_model.network.model import Pi0, TimeCondition, embed_time
from pi0_model.network.ops import PLAIN, Ops, rms_norm
from pi0_model.network.siglip import RunVisionBlock, VisionBlock
from pi0_model.normalization import Floats
from pi0_model.recipe import Recipe
from pi0_model.rtc import guidance_gain
from pi0_model.transforms import ModelInput


class Flow(NamedTuple):
    """What the denoising stage takes besides the cache, in float32."""

    noise: Tensor  # [batch, horizon, action width]
    state: Tensor  # [batch, state width]
    target: Tensor  # like noise: what is left of the previous chunk
    weights: Tensor  # [batch, horizon]; zero where there is no target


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
        self._rtc_mode, self._most_guidance = recipe.rtc_mode, recipe.rtc_max_guidance_weight

        def condition_at(time: float) -> TimeCondition:
            width = model.sizes.expert.width
            embedding = embed_time(time, width, recipe.min_period, recipe.max_period)
            return model.condition_on(embedding.to(self.device))

        times = [1 - i / recipe.num_steps for i in range(recipe.num_steps)]
        self._steps = [(time, condition_at(time)) for time in times]
        self._clean = condition_at(0.0)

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
        self, flow: Flow, lengths: Tensor, cache: Tensor, ops: Ops = PLAIN, steps: int | None = None
    ) -> Tensor:
        """Euler steps from noise to normalised actions. `steps` stops early, for timing."""
        x, target, weights, mode = flow.noise, flow.target, flow.weights[..., None], self._rtc_mode
        with_state, without_state = self._suffix_spans(lengths)
        clamped = weights > 0
        for i, (time, condition) in enumerate(self._steps[:steps]):
            # The state token never sees the actions, so its keys and values hold for later steps.
            first = i == 0 or mode == "exact"  # which works on copies of the cache
            state, span = (flow.state, with_state) if first else (None, without_state)
            if mode == "trained":
                x = torch.where(clamped, target, x)
                condition = condition.with_rows(clamped, self._clean)
            velocity_at = partial(self._velocity, state, condition, span, ops)
            gain = guidance_gain(time, self._most_guidance)
            if mode == "exact":
                with torch.enable_grad():
                    x = x.detach().requires_grad_()
                    # Autograd needs each layer's keys to stay as they were when it read them.
                    velocity = velocity_at([layer.clone() for layer in cache], x)
                    estimate = x - time * velocity
                    error = weights * (target - estimate.detach())
                    (correction,) = torch.autograd.grad(estimate, x, error)
                x, velocity = x.detach(), velocity.detach() - gain * correction
            else:
                velocity = velocity_at(cache, x)
            if mode == "guided":  # the same, taking the Jacobian for the identity
                error = target - torch.add(x, velocity, alpha=-time)
                velocity = torch.addcmul(velocity, weights, error, value=-gain)
            x = torch.add(x, velocity, alpha=-1 / len(self._steps))
        return torch.where(clamped, target, x) if mode == "trained" else x

    def _suffix_spans(self, lengths: Tensor) -> tuple[Span, Span]:
        horizon, end = self.horizon, lengths + self.suffix_slots
        slot = torch.arange(self.suffix_slots, device=self.device)
        # The state token is last among the suffix's slots, but first in position.
        positions = lengths[:, None] + (slot + self.suffix_slots - horizon) % self.suffix_slots
        actions = Span(rope_table(positions[:, :horizon], self._frequencies), None, end)
        if self.model.state_in is None:
            return actions, actions
        first = (slot >= horizon) * horizon
        return Span(rope_table(positions, self._frequencies), first, end), actions

    def _velocity(
        self,
        state: Tensor | None,
        time: TimeCondition,
        span: Span,
        ops: Ops,
        cache: Tensor | list[Tensor],
        x: Tensor,
    ) -> Tensor:
        model = self.model
        tokens = model.embed_actions(x, time, ops)
        if state is not None and model.state_in is not None:
            tokens = torch.cat([tokens, model.state_in(state)[:, None]], dim=1)
        hidden = model.expert(tokens.flatten(0, 1), time.norms, cache, span, ops)
        hidden = rms_norm(hidden, time.norms[-1].scale, time.norms[-1].shift)
        velocity = ops.project(hidden, model.action_out.weight, model.action_out.bias)
        return velocity.view(*tokens.shape[:2], -1)[:, : self.horizon]

    @torch.no_grad()
    def sample(self, item: ModelInput) -> Floats:
        """The plain path, which the engine must agree with: eager, unpadded, one observation."""
        pixels = np.empty((len(item.images), *item.images[0].canvas_shape), np.float32)
        for image, canvas in zip(item.images, pixels, strict=True):
            image.paint(canvas)
        images, text = (torch.tensor(array, device=self.device) for array in (pixels, item.tokens))
        tokens = torch.cat([self.encode_images(images).float(), self.model.embed_text(text)])
        lengths = torch.tensor([len(tokens)], device=self.device)
        cache = self.new_cache(1, self.suffix_slots + len(tokens))
        self.fill_prefix(tokens[None], lengths, cache)
        guide = item.guide or (np.zeros_like(item.noise), np.zeros_like(item.noise[:, 0]))
        flow = Flow(
            *(torch.tensor(a[None], device=self.device) for a in (item.noise, item.state, *guide))
        )
        return self.denoise(flow, lengths, cache)[0].cpu().numpy()
