"""The last stage of π0 and π0.5: from a filled cache to actions."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from pi0_model.engine.buckets import Bucket
from pi0_model.engine.workspace.base import Workspace
from pi0_model.engine.workspace.transfers import Input, Output
from pi0_model.network.ops import Ops
from pi0_model.sampling.flow import Flow, Sampler
from pi0_model.sampling.passes import Trace
from pi0_model.transforms import ModelInput
from pi0_model.transforms.normalization import Floats


class FlowWorkspace(Workspace):
    sampler: Sampler

    def __init__(self, sampler: Sampler, largest: Bucket) -> None:
        sizes, batch = sampler.model.sizes, largest.batch
        chunk = (batch, sampler.horizon, sizes.action_width)
        shapes = (chunk, (batch, sizes.state_width), chunk, chunk[:2])
        super().__init__(
            sampler, largest, [Input(sampler.device, torch.float32, *s) for s in shapes]
        )
        self._trajectory = sampler.new_trajectory(batch)
        self._actions = Output(self._trajectory.points[:, -1])

    def denoise(self, batch: int, cameras: int, ops: Ops, steps: int | None = None) -> None:
        flow = Flow(*(buffer.tensor[:batch] for buffer in self._others))
        lengths, cache = self._counts.tensor[1, :batch], self._cache_for(batch, cameras)
        self.sampler.denoise(flow, lengths, cache, ops, self._trajectory.first(batch), steps)
        self._actions.download(batch)

    def outputs(self, count: int) -> Floats:
        return self._actions.read(count)

    @contextmanager
    def forced(self, expected: Sequence[Trace]) -> Iterator[None]:
        _, forced_points, forced = self._trajectory.first(len(expected))
        forced_points.copy_(torch.stack([trace.states for trace in expected]))
        forced.fill_(True)
        yield
        forced.fill_(False)

    def _states(self, row: int) -> Tensor:
        return self._trajectory.points[row].clone()

    def _other_values(self, item: ModelInput) -> Iterable[Any]:
        return item.noise, item.state, *(item.guide or ())
