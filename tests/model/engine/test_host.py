"""Engines that share a process: what is held once, and that no action changes for it."""

import gc
import itertools
import threading
import weakref
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves

from pi0_model.backends import onednn
from pi0_model.backends.backend import Backend
from pi0_model.backends.registry import BACKENDS
from pi0_model.checkpoint.load import open_checkpoint
from pi0_model.checkpoint.weights import model_bytes
from pi0_model.engine import engine as engine_module
from pi0_model.engine import memory, reading, slices
from pi0_model.engine.fallback import Failures
from pi0_model.engine.host import Host
from pi0_model.engine.made_up import made_up_input
from pi0_model.engine.plan import Plan
from pi0_model.engine.startup import start_engine
from pi0_model.errors import NotEnoughMemoryError, SetupError
from testkit import reference
from testkit.fine_tunes import fine_tune
from testkit.serving_thread import ServingThread
from tests.model.backends.test_int8 import needs_int8

CPU, FLOAT32, BFLOAT16 = torch.device("cpu"), torch.float32, torch.bfloat16
CAPTURED = Plan("captured", {"vision": ("padded",)}, graphs=True)


@pytest.fixture(scope="module")
def demo():
    return open_checkpoint("demo", num_steps=2)


@pytest.fixture(autouse=True)
def captures_that_a_cpu_can_replay(monkeypatch):
    def capture(work, rehearsed, kind):
        assert rehearsed  # or its extra run would write to shared buffers, beside a batch
        return work

    monkeypatch.setattr(engine_module, "capture", capture)


@pytest.fixture
def no_collector():
    """A server freezes it, so memory must come back without."""
    gc.disable()
    yield
    gc.enable()


def act(engine, seed=0):
    recipe, cameras = engine.workspace.sampler.recipe, engine.buckets.cameras[-1]
    return engine.run([made_up_input(recipe, engine.target.sizes, cameras, 9, seed)]).actions


def alone(checkpoint, dtype=FLOAT32, **options):
    def load():
        return checkpoint.load_model(CPU, dtype)[0]

    return act(start_engine(load, checkpoint.recipe, **options))


def tensors_of(engine):
    shares = engine.workspace.sampler.model.shares
    return [tensor for share in shares for tensor in tree_leaves(share.value)]


def bits(engine):
    return [t.to_dense().view(-1).view(torch.uint8).clone() for t in tensors_of(engine)]


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (FLOAT32, {}),
        (BFLOAT16, {"plan": CAPTURED}),
        (BFLOAT16, {"fp8_vision": True}),
        pytest.param(BFLOAT16, {"int8": True, "compile": False}, marks=needs_int8),
    ],
    ids=["prepacked", "padded", "fp8", "int8"],
)
def test_a_fine_tune_costs_only_what_changed_and_acts_as_it_does_alone(demo, dtype, options):
    host, tuned = Host(), fine_tune(demo, 1)
    base, fingerprint = host.start(demo, CPU, dtype, **options)
    before = bits(base)
    other, other_fingerprint = host.start(tuned, CPU, dtype, **options)
    assert (base.fallback, other.fallback) == (None, None)
    assert fingerprint == demo.load_model(CPU, dtype)[1] != other_fingerprint

    first, second = (engine.workspace.sampler.model for engine in (base, other))
    for tower, is_shared in (("vision", True), ("language", True), ("expert", False)):
        weights = (getattr(model, tower).blocks[0].down.weight for model in (first, second))
        assert (next(weights) is next(weights)) == is_shared
    assert first.embedding is second.embedding and base.workspace._cache is other.workspace._cache

    expected = alone(demo, dtype, **options), alone(tuned, dtype, **options)
    assert not np.array_equal(*expected)
    for _ in range(2):
        assert np.array_equal(act(base), expected[0]) and np.array_equal(act(other), expected[1])
    assert all(map(torch.equal, bits(base), before))


def test_tensors_are_equal_by_their_values_whatever_the_files_dtype(editable):
    rounded, host = editable(), Host()
    with rounded.tensors() as tensors:
        tensors |= {name: t.bfloat16() for name, t in tensors.items() if ".mlp." in name}
    engines = [host.start(editable().open(), CPU, BFLOAT16)]
    held = host.weight_bytes()
    engines.append(host.start(rounded.open(), CPU, BFLOAT16))
    assert host.weight_bytes() == held


def test_one_value_makes_a_tensor_another_one(editable):
    changed, host = editable(), Host()
    with changed.tensors() as tensors:
        name = next(n for n in tensors if "language_model" in n and "layers.0.mlp.down" in n)
        tensors[name][-1, -1] += 1
    engines = [host.start(editable().open(), CPU, FLOAT32)]
    held = host.weight_bytes()
    engines.append(host.start(changed.open(), CPU, FLOAT32))
    assert host.weight_bytes() - held == tensors[name].float().nbytes


def test_a_shared_matrix_is_dropped_as_soon_as_it_is_read(demo, monkeypatch):
    host, held = Host(), []
    base = host.start(demo, CPU, FLOAT32)
    add, before = host._weights.add, host.weight_bytes()
    monkeypatch.setattr(host._weights, "add", lambda *a: held.append(a) or add(*a))
    again = host.start(demo, CPU, FLOAT32)
    assert not held and host.weight_bytes() == before and base[1] == again[1]


@pytest.mark.parametrize("options", [{}, {"plan": CAPTURED}], ids=["eager", "captured"])
def test_any_kinds_start_in_slices_while_others_serve_and_change_no_action(options):
    small = {"num_steps": 1, "max_prompt_tokens": 16}
    pi0 = reference.open_reference("lerobot_pi0", **small)
    cameras = tuple(replace(camera, use="required") for camera in pi0.recipe.cameras[:2])
    black = replace(pi0, recipe=replace(pi0.recipe, cameras=cameras, black_slots=(1,)))
    fast = reference.open_reference("lerobot_pi0_fast", max_prompt_tokens=16, max_decoding_steps=4)
    served = [pi0, black]
    new = [fine_tune(black, 8, expert_only=False), fine_tune(pi0, 8, expert_only=False), fast]
    host = Host()
    engines = [host.start(checkpoint, CPU, FLOAT32, **options)[0] for checkpoint in served]
    with ServingThread(lambda: [act(engine) for engine in engines], slack=0.05) as serving:
        started = [host.start(c, CPU, FLOAT32, serving.in_slice, **options)[0] for c in new]
    expected = [alone(checkpoint, **options) for checkpoint in served + new]
    assert len(serving.results) > 2
    for actions in (*serving.results, [act(engine) for engine in engines + started]):
        assert all(map(np.array_equal, actions, expected))


def test_no_batch_overlaps_work_on_shared_buffers(demo, monkeypatch):
    class Watching(Backend):
        def ops(self, below, target, choice):
            def attend(queries, cache, *span):
                if cache.untyped_storage().data_ptr() == base.workspace._cache.data_ptr():
                    overlaps.append(not standing_still.is_set())
                return below.attend(queries, cache, *span)

            return replace(below, attend=attend)

    def in_slice(work, seconds):
        standing_still.set()
        work()
        standing_still.clear()

    monkeypatch.setitem(BACKENDS, "watching", Watching())
    monkeypatch.setattr(slices, "SLICE_SECONDS", 0)  # each ends at once, unless it must not
    host, overlaps, standing_still = Host(), [], threading.Event()
    base, _ = host.start(demo, CPU, FLOAT32, plan=CAPTURED)
    watched = replace(CAPTURED, backends={"prefix": ("watching",)})
    host.start(demo, CPU, FLOAT32, in_slice, plan=watched)
    assert overlaps and not any(overlaps)


def test_fifty_updates_leave_nothing_behind(demo, no_collector):
    host, stopped, gone = Host(), [], []
    base, _ = host.start(demo, CPU, FLOAT32)
    held, kept = host.weight_bytes(), set(map(id, tensors_of(base)))
    for number in range(1, 51):
        engine, _ = host.start(fine_tune(demo, number), CPU, FLOAT32)
        gone += [weakref.ref(t) for t in tensors_of(engine) if id(t) not in kept]
        host.stop(engine, lambda work, seconds: work())
        stopped.append(engine)
    assert host.weight_bytes() == held and not any(tensor() is not None for tensor in gone)
    with pytest.raises(RuntimeError, match="stopped"):
        stopped[0].run([made_up_input(demo.recipe, demo.sizes, 2, 9)])
    cache = weakref.ref(base.workspace._cache)
    del base
    assert (host.weight_bytes(), cache()) == (0, None)


class Full(Backend):
    def ops(self, below, target, choice):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")


@pytest.mark.parametrize(
    "fault", ["host memory", "device memory", "weights", "check", "disk", "given up"]
)
def test_a_start_that_fails_frees_what_it_took_and_leaves_the_rest(demo, fault, monkeypatch):
    host, new, options = Host(), fine_tune(demo, 1, expert_only=False), {}
    base, _ = host.start(demo, CPU, FLOAT32)
    held, expected = host.weight_bytes(), act(base)

    def in_slice(work, seconds):
        if fault == "given up" and host.weight_bytes() > held:
            raise KeyError("no more")
        work()

    error, message = SetupError, "not finite"
    with monkeypatch.context() as patch:
        if fault == "host memory":
            patch.setattr(memory, "available_memory", lambda: 1.5 * held - host.weight_bytes())
            error, message = NotEnoughMemoryError, "too little memory"
        elif fault == "device memory":
            patch.setattr(onednn.OneDnn, "ops", Full.ops)  # though the next path would work
            error, message = NotEnoughMemoryError, "Tried to allocate"
        elif fault == "weights":
            new = fine_tune(demo, np.nan)
        elif fault == "check":
            patch.setattr(onednn, "_gated_mlp", lambda *a, mlp=onednn._gated_mlp: mlp(*a) * 1.05)
            options, message = {"plan": base.plan}, "differs from the plain one"
            new = fine_tune(demo, 1)
        elif fault == "disk":  # any error that is not ours
            patch.setattr(reading, "trim_heap", Mock(side_effect=OSError("stale file handle")))
            error, message = OSError, "stale file handle"
        else:
            patch.setattr(slices, "_NO_NEW_STEP_AFTER", 0)
            error, message = KeyError, "no more"
        with pytest.raises(error, match=message) as still_held:
            host.start(new, CPU, FLOAT32, in_slice, **options)
    assert still_held and host.weight_bytes() == held and np.array_equal(act(base), expected)


def test_a_path_that_broke_the_device_is_skipped_only_by_policies_that_have_it(demo):
    def start(*failed):
        return Host().start(demo, CPU, FLOAT32, failures=Failures(failed, "a fault"))[0]

    unaffected = start("compiled, CUDA graphs, tuned kernels", "compiled, CUDA graphs")
    assert (unaffected.plan.name, unaffected.fallback) == ("eager, prepacked weights", None)
    slower = start(unaffected.plan.name)
    assert (slower.plan.name, slower.fallback) == ("eager", "a fault")


def test_a_stall_during_a_live_start_does_not_stay_in_the_cost(demo, monkeypatch):
    """No robot would be admitted at that cost, so no batch would ever correct it."""
    host, stalls = Host(), []
    base, _ = host.start(demo, CPU, FLOAT32)

    def finish_warm_up(engine, finish=engine_module.Engine.finish_warm_up):
        finish(engine)
        times = itertools.chain([[1e6] * 3] * stalls.pop(), itertools.repeat([1.0] * 3))
        engine._clock.intervals_ms = lambda: next(times)

    monkeypatch.setattr(engine_module.Engine, "finish_warm_up", finish_warm_up)
    monkeypatch.setattr(engine_module, "seconds_waited", lambda: 0)
    stalls.append(100)
    tuned, _ = host.start(fine_tune(demo, 1), CPU, FLOAT32, lambda work, _: work())
    assert tuned.cost(1, 1, 10) == base.cost(1, 1, 10)
    stalls.append(2)
    other = replace(demo, recipe=replace(demo.recipe, num_steps=demo.recipe.num_steps + 1))
    other, _ = host.start(other, CPU, FLOAT32, lambda work, _: work())
    assert other.cost(1, 1, 10) < 1 and other.cost(1, 1, 10) != base.cost(1, 1, 10)


def test_a_first_model_that_cannot_fit_is_refused_before_it_is_read(demo, monkeypatch):
    monkeypatch.setattr(memory, "available_memory", lambda: model_bytes(demo.sizes, FLOAT32))
    with pytest.raises(NotEnoughMemoryError):
        Host().start(replace(demo, tensors={}), CPU, FLOAT32)


def test_a_fallback_reads_the_plain_matrices_that_only_others_held_converted(demo, monkeypatch):
    host, tuned = Host(), fine_tune(demo, 1)
    base, _ = host.start(demo, CPU, FLOAT32)
    monkeypatch.setattr(onednn, "_gated_mlp", lambda *a, mlp=onednn._gated_mlp: mlp(*a) * 1.05)
    engine, _ = host.start(tuned, CPU, FLOAT32)
    assert (base.fallback, engine.plan.name) == (None, "eager")
    assert np.array_equal(act(engine), alone(tuned, plan=engine.plan))


@pytest.mark.parametrize("layer", ["vision.blocks.0.down", "language.blocks.0.gate_up", "a.down"])
@pytest.mark.parametrize(
    ("name", "error"),
    [("onednn", 0), ("padded", 0), ("fp8", 0.04), pytest.param("int8", 0.02, marks=needs_int8)],
)
def test_a_converted_matrix_gives_the_plain_one_back(name, error, layer):
    """At shapes that are padded, and that int8 cuts into slices."""
    shape = (2 * 4112, 48) if layer.endswith("gate_up") else (48, 4112)
    plain = torch.randn(shape, generator=torch.Generator().manual_seed(0)).bfloat16()
    if name == "onednn" and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        plain = plain.float()
    recovered = BACKENDS[name].plain_weight(layer, BACKENDS[name].weight(layer, plain))
    difference = recovered[: shape[0], : shape[1]].float() - plain
    assert difference.norm() <= error * plain.float().norm()
