"""The engine: a batch of inputs in, normalised action chunks or their tokens out."""

import itertools
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial

import torch

from pi0_model.engine.buckets import Bucket, Buckets
from pi0_model.engine.costs import CostTable
from pi0_model.engine.cuda_graphs import EventClock, Stage, capture
from pi0_model.engine.interface import Result, StageTimes
from pi0_model.engine.workspace import Workspace
from pi0_model.network.ops import PLAIN, Ops
from pi0_model.network.siglip import RunVisionBlock, VisionBlock
from pi0_model.transforms import ModelInput


@dataclass(frozen=True)
class Plan:
    """How each stage is computed."""

    name: str
    vision_block: RunVisionBlock = VisionBlock.forward
    ops: Ops = PLAIN
    last_ops: Ops | None = None  # the last stage's, where they differ
    # By stage and batch size, where tuning found something faster than `ops`.
    tuned: Mapping[tuple[str, int], Ops] = field(default_factory=dict)
    compiled: bool = False
    graphs: bool = False


class _WallClock:
    def __init__(self, marks: int) -> None:
        self._times = [0.0] * marks

    def mark(self, index: int) -> None:
        self._times[index] = time.perf_counter()

    def intervals_ms(self) -> list[float]:
        return [1e3 * (end - start) for start, end in itertools.pairwise(self._times)]


class Engine:
    """One thread must own it, from warm-up on. `startup.start_engine` builds one."""

    def __init__(self, workspace: Workspace, buckets: Buckets, plan: Plan) -> None:
        self.buckets = buckets
        self.plan = plan
        self._workspace = workspace
        self.max_batch = buckets.batches[-1]
        sampler = workspace.sampler
        self.name = f"{plan.name}; {str(sampler.dtype).removeprefix('torch.')} on {sampler.device}"
        self._on_gpu = sampler.device.type == "cuda"
        self._clock = EventClock(4) if self._on_gpu else _WallClock(4)
        self._pool = torch.cuda.graph_pool_handle() if plan.graphs else None
        self._costs = self._new_costs()
        self._stages: dict[Hashable, Stage] = {}
        self._compiler_stance: Callable[[], AbstractContextManager[object]] = nullcontext

    def finish_warm_up(self, probe: ModelInput) -> None:
        """From here on, a shape that needs compiling is an error rather than a stall."""
        if self.plan.graphs:
            return
        if self.plan.compiled:
            self._compiler_stance = partial(torch.compiler.set_stance, "fail_on_recompile")
        # The times so far include compiling and other first-use costs.
        self._costs = self._new_costs()
        self.run([probe])

    def cost(self, batch: int, cameras: int, tokens: int) -> float:
        return self._costs.seconds(self.buckets.nearest(batch, cameras, tokens))

    def prefetch(self, items: Sequence[ModelInput]) -> None:
        self._workspace.prefetch_images(items, Bucket.of(items))

    @torch.no_grad()
    def run(self, items: Sequence[ModelInput]) -> Result:
        exact = Bucket.of(items)
        padded = self.buckets.nearest(*exact)
        bucket = padded if self.plan.compiled else exact  # eager code takes any shape
        vision, prefix, generate = self._stages_for(bucket)
        with self._compiler_stance():
            self._clock.mark(0)
            self._workspace.load_images(items, bucket)
            vision()
            self._workspace.load_rest(items)  # while a GPU is busy with the images
            self._clock.mark(1)
            prefix()
            self._clock.mark(2)
            generate()
            while self._workspace.unfinished(bucket.batch):
                generate()
            self._clock.mark(3)
        actions = self._workspace.outputs(len(items))
        times = StageTimes(*self._clock.intervals_ms())
        usual_ms = sum(times[:2]) + times.denoise_ms * self._workspace.usual_work(items)
        self._costs.record(padded, usual_ms / 1e3)
        return Result(actions, times)

    def check_device(self) -> None:
        if self._on_gpu:
            torch.cuda.synchronize()  # a fatal CUDA error is sticky

    def _new_costs(self) -> CostTable:
        sizes = self._workspace.sampler.model.sizes
        return CostTable(sizes.vision.tokens, varies=sizes.kind == "pi0_fast")

    def _stages_for(self, bucket: Bucket) -> tuple[Stage, Stage, Stage]:
        plan, space, (batch, cameras, _) = self.plan, self._workspace, bucket
        last_ops = plan.tuned.get(("denoise", batch), plan.last_ops or plan.ops)
        return (
            self._stage(space.vision, batch * cameras, using=plan.vision_block),
            self._stage(space.prefix, bucket, using=plan.tuned.get(("prefix", batch), plan.ops)),
            self._stage(space.generate, batch, cameras, using=last_ops),
        )

    def _stage(self, method: Callable[..., None], *shape: Hashable, using: object) -> Stage:
        key = (method.__name__, shape)
        if not self.plan.graphs:
            return partial(method, *shape, using)
        if key not in self._stages:
            self._stages[key] = capture(partial(method, *shape, using), self._pool)
        return self._stages[key]
