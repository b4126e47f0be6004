"""Where an engine's time goes."""

import json
import math
import time
from collections import defaultdict
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch.profiler import DeviceType, profile

from pi0_model.backends.backend import STAGES
from pi0_model.engine.buckets import Bucket
from pi0_model.engine.cuda_graphs import Work, capture
from pi0_model.engine.device import check_device
from pi0_model.engine.engine import Engine
from pi0_model.engine.plan import Plan
from pi0_model.transforms import ModelInput
from testkit.gpu_checks import Subject

_KERNELS_SHOWN = 14


def time_engine(label: str, engine: Engine, items: list[ModelInput], repeats: int) -> None:
    rows = []
    for _ in range(repeats + 2):
        started = time.perf_counter()
        stages = engine.run(items).times
        rows.append((*stages, 1e3 * (time.perf_counter() - started)))
    vision, prefix, denoise, total = np.median(rows[2:], axis=0)
    print(
        f"     {label:<34} batch {len(items)}: vision {vision:6.2f}  prefix {prefix:6.2f}  "
        f"denoise {denoise:6.2f}  total {total:7.2f} ms  {1e3 * len(items) / total:6.1f} chunks/s"
    )


def time_shapes(subject: Subject, repeats: int) -> None:
    engine, item = subject.engine, subject.item(3)
    longest = replace(item, tokens=np.resize(item.tokens, engine.buckets.texts[-1]))
    batches = [[item] * size for size in engine.buckets.batches]
    for items in (*batches, [subject.item(2)], [subject.item(1)], [longest]):
        label = f"{len(items[0].images)} cameras, {len(items[0].tokens)} tokens"
        time_engine(label, engine, items, repeats)


def time_slower_paths(subject: Subject, repeats: int) -> None:
    plan = subject.engine.plan
    for slower in (
        replace(plan, name="without graphs", graphs=False),
        replace(plan, name="without kernels", tuned=()),
        Plan("graphs without compiling", {}, graphs=True),
        Plan("eager", {}),
    ):
        time_engine(slower.name, subject.on_path(slower), [subject.item(3)], repeats)


@torch.no_grad()
def profile_stages(engine: Engine, items: list[ModelInput]) -> None:
    engine.run(items)  # which leaves its inputs in the workspace
    bucket, workspace = engine.buckets.nearest(*Bucket.of(items)), engine.workspace
    for stage in STAGES:
        ops = engine.plan.ops(engine.target, stage, bucket.batch)
        work = partial(getattr(workspace, stage), *workspace.shape(stage, bucket), ops)
        kernels = _kernel_times(capture(work) if engine.plan.graphs else work, engine.target.device)
        launches, total = sum(map(len, kernels.values())), sum(map(sum, kernels.values()))
        print(f"     {stage} at batch {bucket.batch}: {launches} kernels, {total / 1e3:.2f} ms")
        for name, times in sorted(kernels.items(), key=lambda k: -sum(k[1]))[:_KERNELS_SHOWN]:
            each = f"{len(times):4} x {np.mean(times):7.1f} us"
            print(f"       {sum(times) / 1e3:7.3f} ms  {each}  {name[:90]}")


def _kernel_times(work: Work, device: torch.device) -> dict[str, list[float]]:
    """Microseconds from the end of the kernel before, since a kernel starts early and waits."""
    work()
    check_device(device)
    with profile() as profiler:
        work()
        check_device(device)
    kind = DeviceType.CUDA if device.type == "cuda" else DeviceType.CPU
    events = [e for e in profiler.events() if e.device_type == kind and not e.cpu_parent]
    times, before = defaultdict(list), min((e.time_range.start for e in events), default=0)
    for event in sorted(events, key=lambda event: event.time_range.end):
        times[event.name].append(event.time_range.end - before)
        before = event.time_range.end
    return times


def print_candidates(plan: Plan) -> None:
    """Each trial's time for its stage, and how it differs from what was chosen."""
    for tuned in plan.tuned:
        print(f"     {tuned.backend} for {tuned.stage} at batch {tuned.batch}")
        for choice, ms in tuned.trials:
            other = {op: form for op, form in choice.items() if form != tuned.choice[op]}
            cost = f"{ms:8.3f} ms" if ms < math.inf else "    dropped"
            print(
                f"       {cost}  {json.dumps(other) if other else f'chosen: {json.dumps(choice)}'}"
            )
    print(f"     buckets that give way to a longer one: {json.dumps(plan.slow_buckets)}")
