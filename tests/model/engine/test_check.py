"""The start-up check, on trained weights: it passes what is right and refuses what is wrong."""

from dataclasses import replace

import pytest
import torch
from torch.utils._pytree import tree_leaves

from pi0_model.backends.backend import ROUNDING, STAGES, Backend
from pi0_model.backends.registry import BACKENDS
from pi0_model.checkpoint.load import open_checkpoint
from pi0_model.engine import startup
from pi0_model.engine.buckets import Buckets
from pi0_model.engine.check import Check
from pi0_model.engine.comparison import differences, excess
from pi0_model.engine.engine import Engine
from pi0_model.engine.made_up import made_up_input
from pi0_model.engine.plan import Plan
from pi0_model.engine.startup import start_engine
from pi0_model.engine.workspace import sampler_for, workspace_for
from pi0_model.errors import SetupError
from pi0_model.sampling.passes import Features
from testkit import reference
from testkit.float32_sums import Float32Sums, like_the_kernels
from tests.model.backends.test_int8 import HAS_INT8, needs_int8

CPU = torch.device("cpu")
PRECISIONS = ["bfloat16", "fp8", pytest.param("int8", marks=needs_int8)]


def in_bfloat16(checkpoint):
    return checkpoint.load_model(CPU, torch.bfloat16)[0], checkpoint.recipe


def plan_in(precision, sizes, **more):
    """`more` adds a backend to a stage."""
    if precision != "int8":
        return like_the_kernels(sizes, precision == "fp8", **more)
    return Plan("int8", {s: ("int8", more[s]) if s in more else ("int8",) for s in STAGES})


@pytest.fixture(scope="module")
def policies():
    fast = reference.open_reference("lerobot_pi0_fast", max_prompt_tokens=32, max_decoding_steps=8)
    return {"demo": in_bfloat16(open_checkpoint("demo")), "fast": in_bfloat16(fast)}


@pytest.fixture(autouse=True)
def float32_sums(monkeypatch):
    monkeypatch.setitem(BACKENDS, "sums", Float32Sums())


@pytest.mark.slow
def test_the_demo_passes_for_each_of_200_seeds_in_every_precision(policies):
    model, recipe = policies["demo"]
    precisions = ["bfloat16", "fp8", "int8"] if HAS_INT8 else ["bfloat16", "fp8"]
    engines = [start_engine(model, recipe, plan=plan_in(p, model.sizes)) for p in precisions]
    for seed in range(200):
        check = Check(model, recipe, Buckets.covering(recipe, 1), every_bucket=True, seed=seed)
        rounded, *quantized = (check.warm_and_verify(engine) for engine in engines)
        assert 0 < rounded.activations < min(found.activations for found in quantized)


class WrongMask(Backend):
    """Every token sees the padding."""

    def ops(self, below, target, choice):
        def attend(queries, cache, first, end):
            return below.attend(queries, cache, first, torch.full_like(end, cache.shape[2]))

        return replace(below, attend=attend)


class SwappedRows(Backend):
    def ops(self, below, target, choice):
        def attend(queries, cache, first, end):
            return below.attend(queries, cache.flip(1), first, end.flip(0))

        return replace(below, attend=attend)


def skip_a_layer(tower):
    def plant(workspace):
        block = getattr(workspace.sampler.model, tower).blocks[-1]
        for layer in (block.out, block.down):
            for part in tree_leaves(layer.weight):
                if not part.is_mkldnn:  # its scales are enough
                    part.zero_()

    return plant


def stale(method, fresh_runs):
    def plant(workspace):
        loads = iter([getattr(workspace, method)] * fresh_runs)
        setattr(workspace, method, lambda *a: next(loads, lambda *_: None)(*a))

    return plant


def stale_state(workspace):
    values = workspace._other_values
    workspace._other_values = lambda item: values(replace(item, state=0 * item.state))


def swapped_outputs(workspace):
    outputs = workspace.outputs
    workspace.outputs = lambda count: outputs(count)[::-1].copy()


def late_euler_times(workspace):
    steps = workspace.sampler._steps
    workspace.sampler._steps = [steps[0], *steps[:-1]]


def longer_euler_steps(workspace):
    """1/19 in place of 1/20."""
    velocity = workspace.sampler.velocity
    workspace.sampler.velocity = lambda *a, **k: velocity(*a, **k) * 20 / 19


def no_last_euler_step(workspace):
    denoise, steps = workspace.denoise, workspace.sampler.recipe.num_steps
    workspace.denoise = lambda *a: denoise(*a, steps=steps - 1)


IN_ANY_POLICY = {
    "skipped vision layer": skip_a_layer("vision"),
    "skipped language layer": skip_a_layer("language"),
    "stale pixels": stale("load_images", 2),
    "stale text": stale("load_rest", 2),
    "swapped outputs": swapped_outputs,
}
IN_A_FLOW = {
    "skipped expert layer": skip_a_layer("expert"),
    "stale state": stale_state,
    "longer Euler steps": longer_euler_steps,
    "no last Euler step": no_last_euler_step,
    "Euler times one step late": late_euler_times,
}


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize(
    ("policy", "fault"),
    [*(("demo", f) for f in IN_ANY_POLICY | IN_A_FLOW), *(("fast", f) for f in IN_ANY_POLICY)],
)
def test_a_fault_in_the_engine_is_refused(policies, policy, fault, precision, monkeypatch):
    def faulty(*arguments, sound=startup.workspace_for):
        workspace = sound(*arguments)
        (IN_ANY_POLICY | IN_A_FLOW)[fault](workspace)
        return workspace

    monkeypatch.setattr(startup, "workspace_for", faulty)
    model, recipe = policies[policy]
    with pytest.raises(SetupError, match="differs from the plain one"):
        start_engine(model, recipe, max_batch=2, plan=plan_in(precision, model.sizes))


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("stage", ["prefix", "denoise"])
@pytest.mark.parametrize("fault", [WrongMask, SwappedRows])
@pytest.mark.parametrize("policy", ["demo", "fast"])
def test_a_fault_in_a_kernel_is_refused(policies, policy, fault, stage, precision, monkeypatch):
    monkeypatch.setitem(BACKENDS, "faulty", fault())
    model, recipe = policies[policy]
    plan = plan_in(precision, model.sizes, **{stage: "faulty"})
    with pytest.raises(SetupError, match=r"differs (from the plain one|with its padding)"):
        start_engine(model, recipe, max_batch=2, plan=plan)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("policy", ["demo", "fast"])
def test_the_same_start_with_no_fault_passes_and_leaves_nothing_forced(policies, policy, precision):
    model, recipe = policies[policy]
    engine = start_engine(model, recipe, max_batch=2, plan=plan_in(precision, model.sizes))
    items = [made_up_input(recipe, model.sizes, 2, 9, seed) for seed in (1, 2)]
    unchecked = Engine(
        workspace_for(engine.workspace.sampler.model, recipe, engine.buckets.largest_first()[0]),
        engine.buckets,
        engine.plan,
    )
    assert (engine.run(items).actions == unchecked.run(items).actions).all()


@pytest.mark.parametrize(
    ("noise", "error", "passes"),
    [
        (0.005, 0.04, True),
        (0.005, 0.06, False),
        (0.03, 0.06, True),
        (0.03, 0.2, False),
        (1, 0.3, False),
    ],
)
def test_features_may_differ_as_much_as_their_tower_magnifies_rounding(
    policies, noise, error, passes
):
    model, recipe = policies["demo"]
    plain = sampler_for(model, recipe).trace(made_up_input(recipe, model.sizes, 2, 9))
    assert 0 < plain.features.noise.max() < 0.02
    features = Features(plain.features.values.float(), torch.full((2,), noise))
    actual = plain._replace(features=features._replace(values=features.values * (1 + error)))
    found = differences(actual, plain._replace(features=features))
    assert (excess(found, ROUNDING[torch.bfloat16]) is None) == passes
