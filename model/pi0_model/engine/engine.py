"""The engine: a batch of inputs in, normalised action chunks or their tokens out."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial

import torch

from pi0_model.backends.backend import STAGES, Stage, Target
from pi0_model.checkpoint.store import TensorStore
from pi0_model.engine.buckets import Bucket, Buckets
from pi0_model.engine.clocks import clock_for
from pi0_model.engine.cores import on_one_core
from pi0_model.engine.costs import CostTable
from pi0_model.engine.cuda_graphs import Work, capture
from pi0_model.engine.device import check_device, is_small
from pi0_model.engine.interface import Result, StageTimes
from pi0_model.engine.plan import Plan
from pi0_model.engine.slices import pause, seconds_waited, uninterrupted
from pi0_model.engine.workspace import Workspace
from pi0_model.sampling.passes import Features, Trace
from pi0_model.transforms import ModelInput


class Engine:
    """It runs one batch at a time. `startup.start_engine` or a `host.Host` builds one."""

    @torch.no_grad()
    def __init__(self, workspace: Workspace, buckets: Buckets, plan: Plan) -> None:
        self._workspace: Workspace | None = workspace
        self.plan = plan
        self.buckets = replace(buckets, slow=plan.slow_buckets)
        self.max_batch = buckets.batches[-1]
        self.fallback: str | None = None  # why a faster path is not in use
        sampler = workspace.sampler
        self.target = target = Target(sampler.model.sizes, sampler.device, sampler.dtype)
        self.name = f"{plan.name}; {str(target.dtype).removeprefix('torch.')} on {target.device}"
        self._fixed_shapes = plan.fixed_shapes
        self._clock = clock_for(target.device, len(STAGES) + 1)
        self.costs = self._new_costs()
        self._ops = {(s, n): plan.ops(target, s, n) for s in STAGES for n in buckets.batches}
        self._graphs: dict[Hashable, Work] = {}
        self._rehearsed: set[Hashable] = set()
        self._shares_buffers = False
        self._compiler_stance: Callable[[], AbstractContextManager[object]] = nullcontext
        # Each of a small model's many operations would wait for any core that has other work.
        self._cores = on_one_core if is_small(target.sizes) and not target.on_gpu else nullcontext
        workspace.encode_black_slots(self._ops["vision", 1])

    @property
    def workspace(self) -> Workspace:
        if self._workspace is None:
            raise RuntimeError("this engine has been stopped")
        return self._workspace

    @torch.no_grad()
    def rehearse(self, bucket: Bucket) -> None:
        """Compile and load what this bucket's captures need, while the buffers are its own."""
        padded = self.buckets.nearest(*bucket)
        for stage in STAGES:
            key, work = self._eager_work(stage, padded, padded.batch)
            if key not in self._rehearsed:
                work()
                self._rehearsed.add(key)

    def share_buffers(self, store: TensorStore) -> None:
        """With the other engines of this thread. A graph keeps the buffers that it captured."""
        self.workspace.share_buffers(store)
        self._shares_buffers = True

    def close(self) -> None:
        """Let go of its graphs, buffers and weights, whoever still refers to the engine."""
        while self._graphs:
            self._graphs.popitem()
            pause()
        self._workspace = None

    def finish_warm_up(self) -> None:
        """From here on, a shape that needs compiling is an error rather than a stall.

        A batch must run after this, before `cost` is asked.
        """
        if self.plan.graphs:
            return
        if self.plan.compiled:
            self._compiler_stance = partial(torch.compiler.set_stance, "fail_on_recompile")
        # The times so far include compiling and other first-use costs.
        self.costs = self._new_costs()

    def cost(self, batch: int, cameras: int, tokens: int) -> float:
        return self.costs.seconds(self.buckets.nearest(batch, cameras, tokens))

    def prefetch(self, items: Sequence[ModelInput]) -> None:
        if workspace := self._workspace:
            workspace.prefetch_images(items, Bucket.of(items))

    def run(self, items: Sequence[ModelInput]) -> Result:
        return self._run(items, after_stage=lambda stage, bucket: None)

    def trace(self, items: Sequence[ModelInput], expected: Sequence[Trace]) -> list[Trace]:
        """`run`, with each item held to the course of its `expected` trace."""
        features: list[Features] = []
        prefixes: list[torch.Tensor] = []

        def exchange(stage: Stage, bucket: Bucket) -> None:
            if stage == "vision":
                features.extend(self.workspace.exchange_features(bucket, expected))
            else:
                prefixes.extend(self.workspace.exchange_prefixes(bucket, expected))

        with self.workspace.forced(expected):
            outputs = self._run(items, exchange).actions
        return self.workspace.traces(features, prefixes, outputs)

    def check_device(self) -> None:
        check_device(self.target.device)

    @torch.no_grad()
    def _run(
        self, items: Sequence[ModelInput], after_stage: Callable[[Stage, Bucket], None]
    ) -> Result:
        exact = Bucket.of(items)
        padded = self.buckets.nearest(*exact)
        bucket = padded if self._fixed_shapes else exact  # eager code takes any shape
        if self.target.on_gpu:
            torch.cuda.set_device(self.target.device)  # another thread may have started it
        vision, prefix, denoise = (self._work(stage, bucket, padded.batch) for stage in STAGES)
        # A start-up check may let other engines run in mid-batch, but not over shared buffers.
        as_a_whole = uninterrupted(padded.batch) if self._shares_buffers else nullcontext()
        with as_a_whole, self._cores(), self._compiler_stance():
            waited_before = seconds_waited()
            self._clock.mark(0)
            self.workspace.load_images(items, bucket)
            vision()
            after_stage("vision", bucket)
            self.workspace.load_rest(items)  # while a GPU is busy with the images
            self._clock.mark(1)
            prefix()
            after_stage("prefix", bucket)
            self._clock.mark(2)
            denoise()
            while self.workspace.unfinished(bucket.batch):
                denoise()
            self._clock.mark(3)
            waited_ms = 1e3 * (seconds_waited() - waited_before)
            actions = self.workspace.outputs(len(items))
        times = StageTimes(*self._clock.intervals_ms())
        usual_ms = sum(times[:2]) + times.denoise_ms * self.workspace.usual_work()
        working_share = 1 - waited_ms / sum(times) if waited_ms else 1
        self.costs.record(padded, working_share * usual_ms / 1e3)
        return Result(actions, times)

    def _work(self, stage: Stage, bucket: Bucket, tuned_batch: int) -> Work:
        key, work = self._eager_work(stage, bucket, tuned_batch)
        if not self.plan.graphs:
            return work
        if key not in self._graphs:
            self._graphs[key] = capture(work, rehearsed=key in self._rehearsed, kind=stage)
        return self._graphs[key]

    def _eager_work(self, stage: Stage, bucket: Bucket, tuned_batch: int) -> tuple[Hashable, Work]:
        """With a key that equal work shares."""
        shape = self.workspace.shape(stage, bucket)
        work = partial(getattr(self.workspace, stage), *shape, self._ops[stage, tuned_batch])
        return (stage, shape, tuned_batch), work  # two batch sizes can have as many images

    def _new_costs(self) -> CostTable:
        sizes = self.target.sizes
        return CostTable(sizes.vision.tokens, varies=sizes.kind == "pi0_fast")
