"""The flow-matching objective of π0 and π0.5."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from pi0_model.network.gemma import Block, Span
from pi0_model.network.ops import PLAIN, Modulation, Ops
from pi0_model.network.siglip import VisionBlock
from pi0_model.sampling.passes import Passes
from pi0_model.training import low_rank
from pi0_model.training.batches import Batch


class Draw(NamedTuple):
    """All that is random in one step."""

    noise: Tensor  # like the actions
    time: Tensor  # [batch]; 1 is pure noise
    delay: Tensor  # [batch]: the leading rows that are given clean, for real-time chunking


def draw_for(actions: Tensor, max_delay: int, generator: torch.Generator) -> Draw:
    size = len(actions)
    beta = torch.rand(size, generator=generator) ** (1 / 1.5)  # the inverse CDF of Beta(1.5, 1)
    # Half get no prefix, since a robot's first chunk has none, and must come from vision alone.
    delay = torch.randint(min(1 - max_delay, 0), max_delay + 1, (size,), generator=generator)
    parts = torch.randn(actions.shape, generator=generator), 0.001 + 0.999 * beta, delay.clamp(0)
    return Draw(*(part.to(actions.device) for part in parts))


def squared_errors(passes: Passes, batch: Batch, draw: Draw, recompute: bool = False) -> Tensor:
    """Of the predicted velocity: [batch, horizon, action width]."""
    model, lengths = passes.model, batch.counts[1]
    run_block = _recomputed_block if recompute else low_rank.run_block
    features = passes.encode_images(
        batch.pixels, PLAIN, _recomputed_vision_block if recompute else VisionBlock.forward
    )
    tokens = passes.join_prefix(features, batch.text, batch.counts)
    # One tensor for each layer and pass: autograd needs keys to stay as they were when read.
    prefix = [layer.clone() for layer in passes.new_cache(*tokens.shape[:2])]
    span = passes.prefix_span(tokens, lengths)
    model.language(
        tokens.flatten(0, 1), model.language.modulations(), prefix, span, PLAIN, run_block
    )
    suffix = passes.new_cache(len(tokens), passes.suffix_slots)
    cache = [torch.cat(parts, dim=2) for parts in zip(suffix, prefix, strict=True)]

    given = _given_rows(draw, passes.horizon)
    time = torch.where(given, 0, draw.time[:, None, None])
    x = time * draw.noise + (1 - time) * batch.actions
    clean = passes.condition_at(draw.time.new_zeros(()))
    condition = passes.condition_at(draw.time[:, None]).with_rows(given, clean)
    span, _ = passes.suffix_spans(lengths)
    velocity = passes.velocity(batch.state, condition, span, cache, x, PLAIN, run_block)
    return (velocity - (draw.noise - batch.actions)).square()


def flow_loss(passes: Passes, batch: Batch, draw: Draw, recompute: bool = False) -> Tensor:
    """The mean over the robot's dimensions, and over the rows that were not given."""
    errors = squared_errors(passes, batch, draw, recompute)[..., : passes.recipe.action_dim]
    counted = ~_given_rows(draw, passes.horizon)
    return (errors.mean(-1, keepdim=True) * counted).sum() / counted.sum()


def _given_rows(draw: Draw, horizon: int) -> Tensor:
    return torch.arange(horizon, device=draw.delay.device)[:, None] < draw.delay[:, None, None]


def _recomputed_vision_block(*arguments: object) -> tuple[Tensor, Tensor]:
    x, normed = checkpoint(VisionBlock.forward, *arguments, use_reentrant=False)
    return x, normed


def _recomputed_block(
    block: Block, x: Tensor, normed: Tensor, norms: Sequence[Modulation], cache: Tensor,
    span: Span, ops: Ops,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    def on_a_copy(x: Tensor, normed: Tensor, before: Tensor) -> tuple[Tensor, ...]:
        """It runs twice, so it must not write to its input."""
        after = before.clone()
        return *low_rank.run_block(block, x, normed, norms, after, span, ops), after

    x, normed, filled = checkpoint(on_a_copy, x, normed, cache.clone(), use_reentrant=False)
    cache.copy_(filled)
    return x, normed
