"""The passes through the network, which sampling and training share.

They meet in one key/value cache, whose slots are

    [ actions | state (π0 only) | cameras, text | padding ]
    [ the newest token | cameras, text, earlier tokens | padding ]    for π0-FAST

Each kind of token sees its own kind and all to its right. So a pass writes at the start of its
view of the cache, and a mask is just a range of slots. No pass reads a value on the host.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pi0_model.network.gemma import Block, RunBlock, Span, rope_frequencies, rope_table
from pi0_model.network.model import PaliGemma, Pi0, TimeCondition, embed_time
from pi0_model.network.ops import PLAIN, Modulation, Ops
from pi0_model.network.siglip import RunVisionBlock, VisionBlock
from pi0_model.recipe import Recipe
from pi0_model.transforms import ModelInput


class Features(NamedTuple):
    """The vision tower's output for one observation."""

    values: Tensor  # [images, tokens, width]
    # [images]: how far the plain path's values move, by relative L2, when only its roundings
    # change. A trained tower magnifies those several times more than a random one.
    noise: Tensor


class Trace(NamedTuple):
    """What one observation leaves behind. Two ways to compute are compared by it."""

    features: Features
    cache: Tensor  # [depth, 2, prefix tokens, head_dim]
    # π0 and π0.5: the noise, then the result of each Euler step, [steps + 1, horizon, width].
    # π0-FAST: the hidden state that chose the last token, [width].
    states: Tensor
    output: Tensor  # normalised actions, or token ids


class PrefixPasses:
    def __init__(
        self, model: PaliGemma, recipe: Recipe, suffix_slots: int, generated_slots: int = 0
    ) -> None:
        """The cache has `suffix_slots` before the prefix, and `generated_slots` after it."""
        self.model, self.recipe = model, recipe
        self.suffix_slots, self.generated_slots = suffix_slots, generated_slots
        self.device, self.dtype = model.embedding.device, model.embedding.dtype
        frequency_dtype = torch.bfloat16 if recipe.rope_frequencies == "bfloat16" else torch.float32
        frequencies = rope_frequencies(model.sizes.language.head_dim, frequency_dtype)
        self._frequencies = frequencies.to(self.device)

    def new_cache(self, batch: int, slots: int) -> Tensor:
        sizes = self.model.sizes.language
        shape = (sizes.depth, 2, batch, slots, sizes.head_dim)
        return torch.zeros(shape, dtype=self.dtype, device=self.device)

    def encode_images(
        self, pixels: Tensor, ops: Ops = PLAIN, run_block: RunVisionBlock = VisionBlock.forward
    ) -> Tensor:
        """[images, side, side, 3] in 0..255 to [images * tokens, width]."""
        features: Tensor = self.model.vision(pixels / 127.5 - 1, ops, run_block)
        return features

    def join_prefix(self, features: Tensor, text: Tensor, counts: Tensor) -> Tensor:
        """Image features and token ids, each padded for every robot, to [batch, length, width].

        counts: [2, batch], each robot's image tokens, then all of its tokens.
        """
        images = features.unflatten(0, (len(text), -1))
        tokens = torch.cat([images, self.model.embed_text(text)], dim=1)
        # Close the gap that absent cameras leave, so that each robot's tokens are one run.
        # The padding after it is then made of text, never of another request's image.
        image_tokens = counts[0, :, None]
        position = torch.arange(tokens.shape[1], device=tokens.device)
        source = position + (position >= image_tokens) * (images.shape[1] - image_tokens)
        return tokens.gather(1, source.clamp(max=len(position) - 1)[..., None].expand_as(tokens))

    def prefix_span(self, tokens: Tensor, lengths: Tensor) -> Span:
        positions = torch.arange(tokens.shape[1], device=self.device).expand(len(tokens), -1)
        return Span(rope_table(positions, self._frequencies), None, lengths)

    @cached_property
    def language_norms(self) -> list[Modulation]:
        return [Modulation(norm.scale.detach()) for norm in self.model.language.modulations()]

    def fill_prefix(
        self, tokens: Tensor, lengths: Tensor, cache: Tensor, ops: Ops = PLAIN
    ) -> Tensor:
        """Cache the keys and values of embedded `tokens`, and return their residual stream."""
        length, span = tokens.shape[1], self.prefix_span(tokens, lengths)
        prefix = cache[..., self.suffix_slots :, :]
        # Masked slots still meet a weight of zero, which an earlier request's NaN would survive.
        prefix[..., length:, :].zero_()
        stream: Tensor = self.model.language(
            tokens.flatten(0, 1), self.language_norms, prefix[..., :length, :], span, ops
        )
        return stream.view_as(tokens)

    def cached_prefix(self, cache: Tensor, row: int, length: int) -> Tensor:
        return cache[:, :, row, self.suffix_slots : self.suffix_slots + length]

    def plain_features(self, item: ModelInput) -> Features:
        canvases = np.empty((len(item.images), *item.images[0].canvas_shape), np.float32)
        for image, canvas in zip(item.images, canvases, strict=True):
            image.paint(canvas)
        pixels, nudge = torch.tensor(canvases, device=self.device), 16 * torch.finfo(self.dtype).eps
        values, nudged = (
            self.encode_images(p).unflatten(0, (len(pixels), -1)) for p in (pixels, pixels + nudge)
        )
        moved = (nudged.float() - values).flatten(1).norm(dim=1)
        return Features(values, moved / values.float().flatten(1).norm(dim=1))

    def plain_prefix(self, item: ModelInput, features: Features) -> tuple[Tensor, Tensor, Tensor]:
        """Eager and unpadded, for one observation: its residual stream, length and cache."""
        text = torch.tensor(item.tokens, device=self.device)
        tokens = torch.cat([features.values.flatten(0, 1).float(), self.model.embed_text(text)])
        lengths = torch.tensor([len(tokens)], device=self.device)
        cache = self.new_cache(1, self.suffix_slots + len(tokens) + self.generated_slots)
        return self.fill_prefix(tokens[None], lengths, cache), lengths, cache


class Passes(PrefixPasses):
    """Of π0 and π0.5."""

    model: Pi0

    def __init__(self, model: Pi0, recipe: Recipe) -> None:
        self.horizon = recipe.action_horizon
        super().__init__(model, recipe, self.horizon + (model.state_in is not None))

    def suffix_spans(self, lengths: Tensor) -> tuple[Span, Span]:
        """With π0's state token, and without it."""
        horizon, end = self.horizon, lengths + self.suffix_slots
        slot = torch.arange(self.suffix_slots, device=self.device)
        # The state token is last among the suffix's slots, but first in position.
        positions = lengths[:, None] + (slot + self.suffix_slots - horizon) % self.suffix_slots
        actions = Span(rope_table(positions[:, :horizon], self._frequencies), None, end)
        if self.model.state_in is None:
            return actions, actions
        first = (slot >= horizon) * horizon
        return Span(rope_table(positions, self._frequencies), first, end), actions

    def condition_at(self, time: Tensor) -> TimeCondition:
        width, recipe = self.model.action_in.out_features, self.recipe
        embedding = embed_time(time, width, recipe.min_period, recipe.max_period)
        return self.model.condition_on(embedding.to(self.device))

    def velocity(
        self,
        state: Tensor | None,
        time: TimeCondition,
        span: Span,
        cache: Tensor | list[Tensor],
        x: Tensor,
        ops: Ops = PLAIN,
        run_block: RunBlock = Block.forward,
    ) -> Tensor:
        model = self.model
        tokens = model.embed_actions(x, time, ops)
        if state is not None and model.state_in is not None:
            tokens = torch.cat([tokens, model.state_in(state)[:, None]], dim=1)
        hidden = model.expert(tokens.flatten(0, 1), time.norms, cache, span, ops, run_block)
        hidden = ops.norm(hidden, time.norms[-1].scale, time.norms[-1].shift, hidden.dtype)
        velocity = ops.project(hidden, model.action_out.weight, model.action_out.bias)
        return velocity.view(*tokens.shape[:2], -1)[:, : self.horizon]
