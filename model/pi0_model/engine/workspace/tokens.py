"""The last stage of π0-FAST: from a filled cache to token ids."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pi0_model.engine.buckets import Bucket
from pi0_model.engine.workspace.base import Workspace
from pi0_model.engine.workspace.transfers import Input, Output
from pi0_model.network.ops import Ops
from pi0_model.sampling.decoding import Decoder
from pi0_model.sampling.passes import Trace
from pi0_model.transforms import ModelInput
from pi0_model.transforms.action_tokens import UNUSED

_GPU_TOKENS_PER_LOOK = 4  # more would waste whole passes over the weights after the last token
_USUAL_TOKENS = 64  # until real observations have been timed


class TokenWorkspace(Workspace):
    sampler: Decoder

    def __init__(self, sampler: Decoder, largest: Bucket) -> None:
        stop_tokens = Input(sampler.device, torch.int64, largest.batch)
        super().__init__(sampler, largest, [stop_tokens])
        self._generation = sampler.new_generation(stop_tokens.tensor)
        self._ids, self._done = Output(self._generation.ids), Output(self._generation.done)
        self._forced_steps = 0
        # Looking costs a CPU nothing, but makes a GPU wait for the host.
        self.tokens_per_look = 1 if sampler.device.type == "cpu" else _GPU_TOKENS_PER_LOOK

    def prefix(self, bucket: Bucket, ops: Ops) -> None:
        stream, batch = self._fill_prefix(bucket, ops), bucket.batch
        lengths = self._counts.tensor[1, :batch]
        self.sampler.begin(stream, lengths, self._generation.first(batch), ops)

    def denoise(self, batch: int, cameras: int, ops: Ops, steps: int | None = None) -> None:
        lengths, cache = self._counts.tensor[1, :batch], self._cache_for(batch, cameras)
        for _ in range(steps or self.tokens_per_look):
            self.sampler.step(lengths, cache, self._generation.first(batch), ops)
        self._ids.download(batch)
        self._done.download(batch)

    def unfinished(self, batch: int) -> bool:
        return not self._done.read(batch).all()

    def usual_work(self) -> float:
        usual = min(_USUAL_TOKENS, self.sampler.generated_slots)
        return usual / self._forced_steps if self._forced_steps else 1.0

    def outputs(self, count: int) -> NDArray[np.int64]:
        return self._ids.read(count)

    @contextmanager
    def forced(self, expected: Sequence[Trace]) -> Iterator[None]:
        forced = self._generation.forced
        for row, trace in enumerate(expected):
            ids = trace.output[trace.output != UNUSED]
            forced[row, : len(ids)] = ids.to(forced.device)
            self._forced_steps = max(self._forced_steps, len(ids) - 1)  # the prefix gives one
        yield
        self._forced_steps = 0
        forced.fill_(UNUSED)

    def _states(self, row: int) -> Tensor:
        return self._generation.hidden[row].clone()

    def _other_values(self, item: ModelInput) -> Iterable[Any]:
        return (item.stop_token,)
