"""π0-FAST: greedy decoding over a key/value cache.

All of a generation's progress is in device tensors, so that one captured step serves every token.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pi0_model.network.gemma import Span, rope_table
from pi0_model.network.model import Pi0Fast
from pi0_model.network.ops import PLAIN, Ops, rms_norm
from pi0_model.recipe import Recipe
from pi0_model.sampling.passes import PrefixPasses, Trace
from pi0_model.transforms import ModelInput
from pi0_model.transforms.action_tokens import NOT_FINITE, UNUSED

_MOST_FORCED = 5


class Generation(NamedTuple):
    """Each is [batch, ...]."""

    stop: Tensor  # the token that ends it
    forced: Tensor  # [batch, _MOST_FORCED + 1]: tokens to take in place of choices, or UNUSED
    ids: Tensor  # [batch, most tokens + 1]; steps past the limit write to the last
    chosen: Tensor  # how many
    newest: Tensor
    done: Tensor
    hidden: Tensor  # [batch, width]: what chose the last token

    def first(self, rows: int) -> "Generation":
        return Generation(*(tensor[:rows] for tensor in self))


class Decoder(PrefixPasses):
    model: Pi0Fast

    def __init__(self, model: Pi0Fast, recipe: Recipe) -> None:
        super().__init__(model, recipe, suffix_slots=1, generated_slots=recipe.max_decoding_steps)
        # openpi skips one position after the prompt, and its outputs depend on that.
        self._gap = int(recipe.prompt_style == "openpi")

    def new_generation(self, stop: Tensor) -> Generation:
        batch, width = len(stop), self.model.sizes.language.width
        ids, hidden = (
            stop.new_zeros(batch, self.generated_slots + 1),
            torch.zeros(batch, width, device=self.device),
        )
        count, newest, done = (
            stop.new_zeros(batch, dtype=t) for t in (torch.int64, torch.int64, torch.bool)
        )
        forced = stop.new_full((batch, _MOST_FORCED + 1), UNUSED)
        return Generation(stop, forced, ids, count, newest, done, hidden)

    def begin(
        self, stream: Tensor, lengths: Tensor, generation: Generation, ops: Ops = PLAIN
    ) -> None:
        """Choose the first token, from the prefix's residual `stream`. An empty row is done."""
        generation.ids.fill_(UNUSED)
        generation.chosen.zero_()
        generation.done.copy_(lengths == 0)
        rows = torch.arange(len(lengths), device=self.device)
        # Before a capture this runs on an earlier bucket's lengths, which may be longer.
        self._choose(stream[rows, (lengths - 1).clamp(0, stream.shape[1] - 1)], generation, ops)

    def step(
        self, lengths: Tensor, cache: Tensor, generation: Generation, ops: Ops = PLAIN
    ) -> None:
        earlier = (lengths + generation.chosen - 1).clamp(0, cache.shape[3] - 2)
        span = Span(rope_table(earlier + self._gap, self._frequencies), None, earlier + 1)
        tokens = self.model.embed_text(generation.newest)
        stream = self.model.language(tokens, self.language_norms, cache, span, ops)
        # The newest token's keys and values join the others, at a slot that differs by row.
        rows = torch.arange(len(lengths), device=self.device)
        cache[:, :, rows, earlier + 1] = cache[:, :, :, 0].clone()
        self._choose(stream, generation, ops)

    def _choose(self, stream: Tensor, generation: Generation, ops: Ops) -> None:
        stop, forced, ids, count, newest, done, chooser = generation
        hidden = rms_norm(stream, self.language_norms[-1].scale, None)
        best, token = self.model.logits(hidden, ops).max(-1)
        given = forced.gather(1, count.clamp(max=_MOST_FORCED)[:, None])[:, 0]
        newest.copy_(torch.where(given != UNUSED, given, token))
        recorded = torch.where(done, UNUSED, torch.where(best.isfinite(), newest, NOT_FINITE))
        ids.scatter_(1, count.clamp(max=self.generated_slots)[:, None], recorded[:, None])
        chooser.copy_(torch.where(done[:, None], chooser, hidden))
        count += 1
        done |= (newest == stop) | (recorded == NOT_FINITE) | (count >= self.generated_slots)

    def sample(self, item: ModelInput) -> NDArray[np.int64]:
        """The plain path: token ids, padded with UNUSED."""
        return self.trace(item, forced=()).output.numpy()

    @torch.no_grad()
    def trace(self, item: ModelInput, forced: Sequence[int] | None = None) -> Trace:
        """Of the plain path, which the engine must agree with. By default on `forced_tokens`."""
        features = self.plain_features(item)
        stream, lengths, cache = self.plain_prefix(item, features)
        generation = self.new_generation(torch.tensor([item.stop_token], device=self.device))
        forced = forced_tokens(item) if forced is None else forced
        generation.forced[0, : len(forced)] = generation.forced.new_tensor(forced)
        self.begin(stream, lengths, generation)
        while not generation.done:
            self.step(lengths, cache, generation)
        prefix = self.cached_prefix(cache, 0, int(lengths))
        return Trace(features, prefix, generation.hidden[0], generation.ids[0].cpu())


def forced_tokens(item: ModelInput) -> list[int]:
    """What two ways to compute both generate when compared, since rounding can break a near tie."""
    return [*item.tokens[: _MOST_FORCED - 1].tolist(), item.stop_token]
