"""Check and time the GPU path, with no network and no server dependencies.

    python -m benchmarks.gpu

It exits with 1 if a check fails. `--device cpu --tiny` rehearses it without a GPU.
"""

import argparse
import gc
import logging
import sys
import time
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

sys.path[:0] = [str(Path(__file__).parents[1] / part) for part in ("model", "client", "proto")]

import numpy as np
import torch

from pi0_model.engine.device import choose_device
from pi0_model.engine.engine import Engine
from pi0_model.engine.plan import Plan
from pi0_model.transforms import ModelInput
from testkit import gpu_checks, reference
from testkit.gpu_checks import Finding, Subject


class Report:
    def __init__(self) -> None:
        self.failures = 0

    def add(self, findings: Iterable[Finding]) -> None:
        for finding in findings:
            self.failures += not finding.passed
            print(finding, flush=True)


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
    for size in engine.buckets.batches:
        time_engine(f"3 cameras, {len(item.tokens)} tokens", engine, [item] * size, repeats)
    for cameras in (2, 1):
        fewer = subject.item(cameras)
        time_engine(f"{cameras} cameras, {len(fewer.tokens)} tokens", engine, [fewer], repeats)
    longest = np.resize(item.tokens, subject.checkpoint.recipe.max_prompt_tokens)
    time_engine(
        f"3 cameras, {len(longest)} tokens", engine, [replace(item, tokens=longest)], repeats
    )


def time_slower_paths(subject: Subject, repeats: int) -> None:
    plan = subject.engine.plan
    for slower in (
        replace(plan, name="without graphs", graphs=False),
        replace(plan, name="without kernels", tuned=()),
        Plan("graphs without compiling", {}, graphs=True),
        Plan("eager", {}),
    ):
        time_engine(slower.name, subject.on_path(slower), [subject.item(3)], repeats)


def start(kind: str, device: torch.device, tiny: bool, **options: object) -> Subject:
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    started = time.perf_counter()
    subject = Subject(kind, device, tiny, **options)
    print(f"\n{kind}: {subject.engine.name}; warm in {time.perf_counter() - started:.0f} s")
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info()
        print(
            f"     memory: {torch.cuda.max_memory_reserved() / 2**30:.1f} GiB at torch's peak; "
            f"{(total - free) / 2**30:.1f} GiB in use on the device when ready"
        )
    return subject


def check_and_time(report: Report, kind: str, device: torch.device, tiny: bool) -> None:
    subject, repeats = start(kind, device, tiny), 1 if tiny else 30
    report.add(gpu_checks.in_bfloat16(subject))
    time_shapes(subject, repeats)
    if device.type == "cuda":
        time_slower_paths(subject, repeats // 3 + 1)


def check_and_time_fp8(report: Report, device: torch.device, tiny: bool) -> None:
    if not gpu_checks.has_fp8(device):
        return print("\nthis GPU has no FP8")
    subject = start("pi0", device, tiny, fp8=True)
    report.add(gpu_checks.in_fp8(subject))
    for size in sorted({1, subject.engine.max_batch}):
        time_engine("3 cameras, FP8", subject.engine, [subject.item(3)] * size, 1 if tiny else 30)


def time_fast(device: torch.device, tiny: bool) -> None:
    subject = start("pi0_fast", device, tiny, max_batch=1)
    label = f"2 cameras, {subject.checkpoint.recipe.max_decoding_steps} tokens out"
    time_engine(label, subject.engine, [replace(subject.item(2), stop_token=0)], 1 if tiny else 10)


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
    check_and_time_fp8(report, device, arguments.tiny)
    time_fast(device, arguments.tiny)
    print()
    report.add(gpu_checks.fast_ids(device))
    for dtype in reference.TOLERANCE:
        for checkpoint in reference.NAMES:
            report.add(gpu_checks.against_lerobot(checkpoint, device, dtype))
    report.add(gpu_checks.with_trained_weights(device))
    print(f"\n{report.failures} checks failed, in {time.perf_counter() - started:.0f} s")
    sys.exit(bool(report.failures))


if __name__ == "__main__":
    main()
