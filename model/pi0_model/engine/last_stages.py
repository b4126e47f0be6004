"""The two ways from a filled cache to an output: denoising, and π0-FAST's decoding."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from pi0_model.engine.buckets import Bucket
from pi0_model.engine.workspace import Input, Workspace
from pi0_model.network.model import Model, Pi0Fast
from pi0_model.network.ops import Ops
from pi0_model.recipe import Recipe
from pi0_model.sampling.decoding import MOST_FORCED, Decoder, padded_forced
from pi0_model.sampling.flow import Flow, Sampler
from pi0_model.transforms import ModelInput
from pi0_model.transforms.normalization import Floats

_GPU_TOKENS_PER_LOOK = 4  # more would waste whole passes over the weights after the last token
_USUAL_TOKENS = 64  # until real observations have been timed


class FlowWorkspace(Workspace):
    sampler: Sampler

    def __init__(self, sampler: Sampler, largest: Bucket) -> None:
        sizes, batch = sampler.model.sizes, largest.batch
        chunk = (batch, sampler.horizon, sizes.action_width)
        shapes = (chunk, (batch, sizes.state_width), chunk, chunk[:2])
        super().__init__(
            sampler, largest, [Input(sampler.device, torch.float32, *s) for s in shapes]
        )
        self._actions = torch.zeros(chunk, device=sampler.device)

    def generate(self, batch: int, cameras: int, ops: Ops, steps: int | None = None) -> None:
        flow = Flow(*(buffer.tensor[:batch] for buffer in self._others))
        lengths, cache = self._counts.tensor[1, :batch], self._cache_for(batch, cameras)
        self._actions[:batch] = self.sampler.denoise(flow, lengths, cache, ops, steps)

    def outputs(self, count: int) -> Floats:
        return self._actions[:count].to("cpu", copy=True).numpy()

    def _other_values(self, item: ModelInput) -> Iterable[Any]:
        return item.noise, item.state, *(item.guide or ())


class TokenWorkspace(Workspace):
    sampler: Decoder

    def __init__(self, sampler: Decoder, largest: Bucket) -> None:
        shapes = ((largest.batch,), (largest.batch, MOST_FORCED + 1))
        super().__init__(sampler, largest, [Input(sampler.device, torch.int64, *s) for s in shapes])
        self._generation = sampler.new_generation(*(buffer.tensor for buffer in self._others))
        # Looking costs a CPU nothing, but makes a GPU wait for the host.
        self.tokens_per_look = 1 if sampler.device.type == "cpu" else _GPU_TOKENS_PER_LOOK

    def prefix(self, bucket: Bucket, ops: Ops) -> None:
        stream, batch = self._fill_prefix(bucket, ops), bucket.batch
        self.sampler.begin(stream, self._counts.tensor[1, :batch], self._generation.first(batch))

    def generate(self, batch: int, cameras: int, ops: Ops, steps: int | None = None) -> None:
        lengths, cache = self._counts.tensor[1, :batch], self._cache_for(batch, cameras)
        for _ in range(steps or self.tokens_per_look):
            self.sampler.step(lengths, cache, self._generation.first(batch), ops)

    def unfinished(self, batch: int) -> bool:
        return not self._generation.done[:batch].cpu().numpy().all()

    def usual_work(self, items: Sequence[ModelInput]) -> float:
        forced = len(items[0].forced_tokens)
        return min(_USUAL_TOKENS, self.sampler.room) / (forced - 1) if forced else 1.0

    def outputs(self, count: int) -> NDArray[np.int64]:
        return self._generation.ids[:count].to("cpu", copy=True).numpy()

    def witness(self, count: int) -> Floats:
        return self._generation.hidden[:count].to("cpu", copy=True).numpy()

    def _other_values(self, item: ModelInput) -> Iterable[Any]:
        return item.stop_token, padded_forced(item)


def workspace_for(model: Model, recipe: Recipe, largest: Bucket) -> FlowWorkspace | TokenWorkspace:
    if isinstance(model, Pi0Fast):
        return TokenWorkspace(Decoder(model, recipe), largest)
    return FlowWorkspace(Sampler(model, recipe), largest)
