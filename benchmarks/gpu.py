"""Check and time the GPU path, with no network and no server dependencies.

    python -m benchmarks.gpu

It exits with 1 if a check fails. `--device cpu --tiny` rehearses it without a GPU.
"""

import argparse
import gc
import logging
import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

sys.path[:0] = [str(Path(__file__).parents[1] / part) for part in ("model", "client", "proto")]

import numpy as np
import torch

from pi0_model.checkpoint.load import Checkpoint
from pi0_model.engine.device import choose_device
from pi0_model.engine.engine import Engine
from pi0_model.engine.startup import FP8_TOLERANCE, Startup
from pi0_model.network.model import Model
from pi0_model.recipe import Recipe
from pi0_model.sampling.flow import Sampler
from pi0_model.transforms import ModelInput
from pi0_model.transforms.action_tokens import UNUSED
from testkit import full_size, reference


class Report:
    def __init__(self) -> None:
        self.failures = 0

    def check(self, what: str, error: float, tolerance: float) -> None:
        passed = error <= tolerance
        self.failures += not passed
        print(f"{'ok  ' if passed else 'FAIL'} {what}: {error:.1e} (limit {tolerance:.0e})")


def default_engine(model: Model, recipe: Recipe, **options: Any) -> Engine:
    """The path that this device serves from by default, with no falling back."""
    startup = Startup(model, recipe, **options)
    return startup.verified(startup.plans(compile=None)[0])


def check_against_lerobot(report: Report, name: str, device: torch.device, dtype: str) -> None:
    errors = []
    for steps in {case.num_steps for case in reference.cases(name).values()}:
        checkpoint = reference.open_reference(name, num_steps=steps)
        model, _ = checkpoint.load_model(device, getattr(torch, dtype))
        engine, transforms = (
            default_engine(model, checkpoint.recipe, max_batch=1),
            checkpoint.transforms(),
        )
        for case in (case for case in reference.cases(name).values() if case.num_steps == steps):
            item = case.prepare(transforms)
            errors.append(case.error(transforms.finish(item, engine.run([item]).actions[0])))
    report.check(f"{name} against LeRobot; {engine.name}", max(errors), reference.TOLERANCE[dtype])


def check_fast_ids(report: Report, name: str, device: torch.device) -> None:
    checkpoint, cases = reference.open_reference(name, max_decoding_steps=24), reference.cases(name)
    model, _ = checkpoint.load_model(device, torch.float32)
    engine = default_engine(model, checkpoint.recipe, max_batch=len(cases))
    rows = engine.run([case.prepare(checkpoint.transforms()) for case in cases.values()]).actions
    wrong = sum(
        ids[ids != UNUSED].tolist() != case.ids
        for ids, case in zip(rows, cases.values(), strict=True)
    )
    report.check(f"{name}: cases with other ids than upstream's; {engine.name}", wrong, 0)


def load(kind: str, device: torch.device, tiny: bool) -> tuple[Checkpoint, Model]:
    tiny_checkpoint = reference.open_reference(f"lerobot_{kind}")
    checkpoint = tiny_checkpoint if tiny else full_size.in_memory(kind, str(device))
    return checkpoint, checkpoint.load_model(device, torch.bfloat16)[0]


def time_fp8(report: Report, device: torch.device, tiny: bool) -> None:
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 9):
        return print("\nthis GPU has no FP8")
    checkpoint, model = load("pi0", device, tiny)
    images, state, prompt = full_size.observation("pi0").values()
    item = checkpoint.transforms().prepare(list(images.values()), state, prompt, seed=0)
    expected = Sampler(model, checkpoint.recipe).sample(item)
    engine = default_engine(model, checkpoint.recipe, fp8=True)
    print(f"\npi0: {engine.name}")
    for size in sorted({1, engine.max_batch}):
        time_engine("3 cameras, FP8", engine, [item] * size, 1 if tiny else 30)
    error = reference.relative_error(engine.run([item]).actions[0], expected)
    report.check("FP8 against bfloat16", error, FP8_TOLERANCE)


def time_fast(device: torch.device, tiny: bool) -> None:
    checkpoint, model = load("pi0_fast", device, tiny)
    engine = default_engine(model, checkpoint.recipe, max_batch=1)
    images, state, prompt = full_size.observation("pi0_fast").values()
    item = checkpoint.transforms().prepare(list(images.values()), state, prompt)
    print(f"\npi0_fast: {engine.name}")
    label = f"2 cameras, {checkpoint.recipe.max_decoding_steps} tokens out"
    time_engine(label, engine, [replace(item, stop_token=0)], 1 if tiny else 10)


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


def check_and_time(report: Report, kind: str, device: torch.device, tiny: bool) -> None:
    checkpoint, model = load(kind, device, tiny)
    on_gpu, repeats = device.type == "cuda", 1 if tiny else 30
    if on_gpu:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    started = time.perf_counter()
    startup = Startup(model, checkpoint.recipe)
    engine = startup.verified(startup.plans(compile=None)[0])
    print(f"\n{kind}: {engine.name}; warm in {time.perf_counter() - started:.0f} s")
    if on_gpu:
        free, total = torch.cuda.mem_get_info()
        print(
            f"     memory: {torch.cuda.max_memory_reserved() / 2**30:.1f} GiB at torch's peak; "
            f"{(total - free) / 2**30:.1f} GiB in use on the device when ready"
        )

    transforms = checkpoint.transforms()
    images, state, prompt = full_size.observation(kind).values()
    frames = [*images.values(), *images.values()]
    largest = engine.max_batch
    items = [transforms.prepare(frames[:3], state, prompt, seed=i) for i in range(largest)]
    for size in engine.buckets.batches:
        time_engine(f"3 cameras, {len(items[0].tokens)} tokens", engine, items[:size], repeats)
    for cameras in (2, 1):
        item = transforms.prepare(frames[:cameras], state, prompt)
        time_engine(f"{cameras} cameras, {len(item.tokens)} tokens", engine, [item], repeats)
    longest = np.resize(items[0].tokens, checkpoint.recipe.max_prompt_tokens)
    item = replace(items[0], tokens=longest)
    time_engine(f"3 cameras, {len(longest)} tokens", engine, [item], repeats)

    mixed = [replace(item, images=item.images[: 3 - i % 3]) for i, item in enumerate(items)]
    replayed = engine.run(mixed).actions
    sampler = Sampler(checkpoint.load_model(device, torch.bfloat16)[0], checkpoint.recipe)
    plain = np.stack([sampler.sample(item) for item in mixed])
    del sampler
    worst = max(map(reference.relative_error, replayed, plain))
    report.check("a mixed batch against the plain path", worst, reference.TOLERANCE["bfloat16"])
    poisoned = replace(mixed[0], noise=mixed[0].noise * np.nan)
    beside_nan = engine.run([poisoned, *mixed[1:]]).actions
    report.check("its rows beside a NaN", np.abs(beside_nan - replayed)[1:].max(initial=0), 0)
    drift = max(np.abs(engine.run(mixed).actions - replayed).max() for _ in range(repeats))
    report.check("the same batch again and again", drift, 0)

    if on_gpu:
        plans = [engine.plan, replace(engine.plan, name="without kernels", tuned={})]
        for plan in (
            replace(plans[0], name="without graphs", graphs=False),
            plans[1],
            startup.eager(),
        ):
            other = Engine(startup.workspace, startup.buckets, plan)
            if plan.name == "without graphs":
                difference = np.abs(other.run(mixed).actions - replayed).max()
                report.check("graph replay against the same kernels, eagerly", difference, 0)
            time_engine(plan.name, other, items[:1], repeats // 3 + 1)

    exact, _ = checkpoint.load_model(device, torch.float32)
    expected = Sampler(exact, checkpoint.recipe).sample(mixed[0])
    error = reference.relative_error(replayed[0], expected)
    report.check("bfloat16 against float32", error, reference.TOLERANCE["bfloat16"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--tiny", action="store_true", help="time the reference checkpoints")
    arguments = parser.parse_args()
    logging.basicConfig(format="%(relativeCreated)7d ms  %(message)s")
    logging.getLogger("pi0_model.engine").setLevel(logging.INFO)
    started, report = time.perf_counter(), Report()
    device = choose_device(arguments.device)
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    print(f"{name}, torch {torch.__version__}")
    for kind in ("pi0", "pi05"):
        check_and_time(report, kind, device, arguments.tiny)
        gc.collect()
    time_fp8(report, device, arguments.tiny)
    gc.collect()
    time_fast(device, arguments.tiny)
    print()
    check_fast_ids(report, "lerobot_pi0_fast", device)  # openpi's would need tensorstore
    for dtype in reference.TOLERANCE:
        for checkpoint in reference.NAMES:
            check_against_lerobot(report, checkpoint, device, dtype)
    print(f"\n{report.failures} checks failed, in {time.perf_counter() - started:.0f} s")
    sys.exit(bool(report.failures))


if __name__ == "__main__":
    main()
