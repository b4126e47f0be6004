"""The parts of `python -m benchmarks.gpu`, the most important first."""

import argparse
import importlib
import time
from collections.abc import Iterable
from dataclasses import replace
from importlib import metadata

import torch

from benchmarks.gpu import CHECKOUT, timing
from benchmarks.gpu.policies import policies
from pi0_model.engine.device import choose_device
from pi0_model.engine.made_up import with_guide
from testkit import full_size, gpu_checks, reference
from testkit.gpu_checks import Finding, Subject


class Bench:
    def __init__(self, device: str, tiny: bool) -> None:
        self.device, self.tiny, self.failures = choose_device(device), tiny, 0
        self.on_gpu, self.repeats = self.device.type == "cuda", 1 if tiny else 30

    def describe(self) -> str:
        card = torch.cuda.get_device_name(self.device) if self.on_gpu else "CPU"
        triton = next((d.version for d in metadata.distributions(name="triton")), "absent")
        return f"{card}, torch {torch.__version__}, Triton {triton}"

    def check(self, findings: Iterable[Finding]) -> None:
        for finding in findings:
            self.failures += not finding.passed
            print(finding)

    def start(self, kind: str, **options: object) -> Subject:
        """The first start of each sort tunes, and later ones take its choices from the cache."""
        started = time.perf_counter()
        subject = Subject(kind, self.device, self.tiny, **options)
        print(f"{kind}: {subject.engine.name}; ready in {time.perf_counter() - started:.1f} s")
        if self.on_gpu:
            free, total = torch.cuda.mem_get_info()
            print(
                f"     memory: {torch.cuda.max_memory_reserved() / 2**30:.1f} GiB at torch's peak; "
                f"{(total - free) / 2**30:.1f} GiB in use on the device when ready"
            )
        return subject


def checks(bench: Bench, kind: str = "pi0") -> None:
    subject = bench.start(kind)
    bench.check(gpu_checks.in_bfloat16(subject))
    timing.time_shapes(subject, bench.repeats)


def profile(bench: Bench) -> None:
    subject = bench.start("pi0")
    _profile_and_candidates(subject)
    if bench.on_gpu:
        timing.time_slower_paths(subject, bench.repeats // 3 + 1)


def fp8(bench: Bench) -> None:
    if not gpu_checks.has_fp8(bench.device):
        return print("this GPU has no FP8")
    subject = bench.start("pi0", fp8=True)
    bench.check(gpu_checks.in_fp8(subject))
    timing.time_shapes(subject, bench.repeats)
    _profile_and_candidates(subject)


def fp8_vision(bench: Bench) -> None:
    """Only timed: it moves the actions further than the limit that `fp8` checks."""
    if not gpu_checks.has_fp8(bench.device):
        return print("this GPU has no FP8")
    subject = bench.start("pi0", fp8_vision=True)
    bench.check([gpu_checks.on_fastest_path(subject.engine)])
    timing.time_shapes(subject, bench.repeats)
    _profile_and_candidates(subject)


def fast(bench: Bench) -> None:
    subject = bench.start("pi0_fast", max_batch=1)
    bench.check([gpu_checks.on_fastest_path(subject.engine)])
    label = f"2 cameras, {subject.checkpoint.recipe.max_decoding_steps} tokens out"
    items = [replace(subject.item(2), stop_token=0)]
    timing.time_engine(label, subject.engine, items, bench.repeats // 3 + 1)
    timing.profile_stages(subject.engine, items)
    bench.check(gpu_checks.fast_ids(bench.device))


def exact(bench: Bench) -> None:
    subject = bench.start("pi0", rtc_mode="exact", max_batch=1)
    bench.check([gpu_checks.on_fastest_path(subject.engine)])
    items = [with_guide(subject.item(3))]
    timing.time_engine("3 cameras, exact", subject.engine, items, bench.repeats)
    timing.profile_stages(subject.engine, items)


def server(bench: Bench) -> None:
    try:
        importlib.import_module("pi0_server.command")
    except ImportError as error:
        return print(f"skipped, since the server cannot run here: {error}")
    from benchmarks.full_size_server import run_servers

    if bench.tiny:
        folder, flags = reference.checkpoint("lerobot_pi0"), ["--tokenizer", reference.TOKENIZER]
    else:
        folder, flags = CHECKOUT / "build/full_size/pi0", []
        full_size.write_checkpoint("pi0", folder, str(bench.device))
    options = argparse.Namespace(
        device=bench.device,
        repeats=10 * bench.repeats,
        robots=[40] if bench.on_gpu else [],
        server_flags=flags,
        int8=False,
        beside=None,
    )
    (measured,) = run_servers(folder, full_size.observation("pi0"), options).values()
    print(f"     through the client: {measured}")


def pi05(bench: Bench) -> None:
    checks(bench, "pi05")


def references(bench: Bench) -> None:
    for dtype in reference.TOLERANCE:
        for name in reference.NAMES:
            bench.check(gpu_checks.against_lerobot(name, bench.device, dtype))
    bench.check(gpu_checks.with_trained_weights(bench.device))


def _profile_and_candidates(subject: Subject) -> None:
    timing.print_candidates(subject.engine.plan)
    for size in sorted({1, subject.engine.max_batch}):
        timing.profile_stages(subject.engine, [subject.item(3)] * size)


PARTS = {
    f.__name__: f
    for f in (checks, profile, fp8, fast, exact, server, pi05, policies, fp8_vision, references)
}
