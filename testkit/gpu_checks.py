"""What must hold on a GPU, for the tests and for `benchmarks.gpu`. A CPU can rehearse it."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from pi0_model.checkpoint.load import Checkpoint, open_checkpoint
from pi0_model.engine.engine import Engine
from pi0_model.engine.plan import Plan
from pi0_model.engine.startup import start_engine
from pi0_model.sampling.flow import Sampler
from pi0_model.transforms import ModelInput
from pi0_model.transforms.action_tokens import UNUSED
from testkit import full_size, reference


class Finding(NamedTuple):
    what: str
    error: float
    limit: float

    @property
    def passed(self) -> bool:
        return self.error <= self.limit

    def __str__(self) -> str:
        verdict = "ok  " if self.passed else "FAIL"
        return f"{verdict} {self.what}: {self.error:.1e} (limit {self.limit:.0e})"


class Subject:
    """An engine in bfloat16, on full-size random weights or on the tiny reference ones."""

    def __init__(
        self, kind: str, device: torch.device, tiny: bool, rtc_mode: str | None = None, **options
    ) -> None:
        self.kind, self.device = kind, device
        checkpoint = (
            reference.open_reference(f"lerobot_{kind}")
            if tiny
            else full_size.in_memory(kind, str(device))
        )
        recipe = replace(checkpoint.recipe, rtc_mode=rtc_mode or checkpoint.recipe.rtc_mode)
        self.checkpoint = replace(checkpoint, recipe=recipe)
        self.engine = _start(self.checkpoint, device, torch.bfloat16, **options)

    def item(self, cameras: int, seed: int = 0) -> ModelInput:
        """The standard workload."""
        images, state, prompt = full_size.observation(self.kind).values()
        frames = [*images.values(), *images.values()][:cameras]
        return self.checkpoint.transforms().prepare(frames, state, prompt, seed=seed)

    def plain_actions(self, items: list[ModelInput], dtype: torch.dtype) -> list[np.ndarray]:
        sampler = Sampler(self.checkpoint.load_model(self.device, dtype)[0], self.checkpoint.recipe)
        return [sampler.sample(item) for item in items]

    def on_path(self, plan: Plan) -> Engine:
        """Unchecked, and on the same weights, so `plan` must take them in the same form."""
        return Engine(self.engine.workspace, self.engine.buckets, plan)


def has_fp8(device: torch.device) -> bool:
    return device.type == "cpu" or torch.cuda.get_device_capability(device) >= (8, 9)


def in_bfloat16(subject: Subject) -> Iterator[Finding]:
    engine, limit = subject.engine, reference.TOLERANCE["bfloat16"]
    yield on_fastest_path(engine)
    mixed = [subject.item(3 - row % 3, seed=row) for row in range(engine.max_batch)]
    actions, plain = engine.run(mixed).actions, subject.plain_actions(mixed, torch.bfloat16)
    yield Finding("a mixed batch against the plain path", _worst(actions, plain), limit)

    poisoned = replace(mixed[0], noise=mixed[0].noise * np.nan)
    beside_nan = engine.run([poisoned, *mixed[1:]]).actions
    yield Finding("its rows beside a NaN", np.abs(beside_nan - actions)[1:].max(initial=0), 0)
    again = np.stack([engine.run(mixed).actions for _ in range(30 if engine.plan.graphs else 1)])
    yield Finding("the same batch again and again", np.abs(again - actions).max(), 0)

    if engine.plan.graphs:
        eager = subject.on_path(replace(engine.plan, graphs=False)).run(mixed).actions
        yield Finding("replay against the same kernels, eagerly", np.abs(eager - actions).max(), 0)
        uncompiled = subject.on_path(Plan("graphs", {}, graphs=True)).run(mixed).actions
        yield Finding("graphs without compiling", _worst(uncompiled, plain), limit)
    exact = subject.plain_actions(mixed[:1], torch.float32)
    yield Finding("bfloat16 against float32", _worst(actions[:1], exact), limit)


def in_fp8(subject: Subject) -> Iterator[Finding]:
    yield on_fastest_path(subject.engine)
    items = [subject.item(3)]
    error = _worst(subject.engine.run(items).actions, subject.plain_actions(items, torch.bfloat16))
    yield Finding("FP8 against bfloat16", error, reference.FP8_TOLERANCE)


def with_trained_weights(device: torch.device) -> Iterator[Finding]:
    """Unlike random weights, the demo's are chaotic on some inputs."""
    for fp8 in (False, True) if has_fp8(device) else (False,):
        engine = _start(open_checkpoint("demo"), device, torch.bfloat16, max_batch=2, fp8=fp8)
        yield on_fastest_path(engine)


def against_lerobot(name: str, device: torch.device, dtype: str) -> Iterator[Finding]:
    cases = reference.cases(name).values()
    for steps in {case.num_steps for case in cases}:
        checkpoint = reference.open_reference(name, num_steps=steps)
        engine = _start(checkpoint, device, getattr(torch, dtype), max_batch=1)
        yield on_fastest_path(engine)
        transforms, errors = checkpoint.transforms(), []
        for case in (case for case in cases if case.num_steps == steps):
            item = case.prepare(transforms)
            errors.append(case.error(transforms.finish(item, engine.run([item]).actions[0])))
        yield Finding(f"{name} against LeRobot", np.max(errors), reference.TOLERANCE[dtype])


def fast_ids(device: torch.device) -> Iterator[Finding]:
    name = "lerobot_pi0_fast"  # openpi's would need tensorstore
    checkpoint, cases = reference.open_reference(name, max_decoding_steps=24), reference.cases(name)
    engine = _start(checkpoint, device, torch.float32, max_batch=len(cases))
    yield on_fastest_path(engine)
    rows = engine.run([case.prepare(checkpoint.transforms()) for case in cases.values()]).actions
    wrong = sum(
        ids[ids != UNUSED].tolist() != case.ids
        for ids, case in zip(rows, cases.values(), strict=True)
    )
    yield Finding(f"{name}: cases with other ids than upstream's", wrong, 0)


def _start(checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype, **options) -> Engine:
    return start_engine(
        lambda: checkpoint.load_model(device, dtype)[0], checkpoint.recipe, **options
    )


def on_fastest_path(engine: Engine) -> Finding:
    reason = f", after {engine.fallback}" if engine.fallback else ""
    return Finding(f"fallbacks before {engine.name}{reason}", bool(engine.fallback), 0)


def _worst(actual, expected) -> float:
    return np.max([reference.relative_error(*pair) for pair in zip(actual, expected, strict=True)])
