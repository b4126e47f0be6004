"""Padding and batch-mates change nothing."""

import dataclasses
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pi0_model.backends import onednn
from pi0_model.checkpoint.load import open_checkpoint
from pi0_model.engine import device, startup
from pi0_model.engine.buckets import Bucket, Buckets
from pi0_model.engine.costs import CostTable
from pi0_model.engine.made_up import made_up_input
from pi0_model.engine.plan import Plan
from pi0_model.network.ops import PLAIN
from pi0_model.sampling.flow import Sampler
from testkit import reference


def load(name):
    checkpoint = open_checkpoint(
        str(reference.checkpoint(name)), tokenizer=str(reference.TOKENIZER), num_steps=2
    )
    return checkpoint.load_model(torch.device("cpu"), torch.float32)[0], checkpoint.recipe


@pytest.fixture(scope="module", params=[("lerobot_pi0", True), ("lerobot_pi05", False)], ids=str)
def running(request):
    name, compile = request.param
    model, recipe = load(name)
    engine = startup.start_engine(model, recipe, compile=compile, max_batch=4)
    return engine, Sampler(*load(name)), lambda *shape: made_up_input(recipe, model.sizes, *shape)


@settings(max_examples=12)
@given(st.lists(st.tuples(st.integers(1, 3), st.integers(1, 48)), min_size=1, max_size=4))
def test_any_batch_gives_each_robot_its_own_result_without_compiling(running, shapes):
    engine, plain, made_up = running
    items = [made_up(*shape, seed) for seed, shape in enumerate(shapes)]
    compilations = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    for item, actions in zip(items, engine.run(items).actions, strict=True):
        assert reference.relative_error(actions, plain.sample(item)) < 1e-5
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == compilations


def test_a_nan_reaches_neither_a_batch_mate_nor_a_later_request(running):
    engine, plain, made_up = running
    healthy, long = made_up(1, 5), made_up(3, 48)
    nan_image = dataclasses.replace(long.images[0], pixels=np.full((224, 224, 3), np.nan))
    poisoned = dataclasses.replace(long, images=(nan_image,) * 3)
    expected = plain.sample(healthy)
    assert np.isnan(engine.run([poisoned] * 4).actions).all()
    assert reference.relative_error(engine.run([healthy, poisoned]).actions[0], expected) < 1e-5
    engine.run([poisoned] * 4)
    assert reference.relative_error(engine.run([healthy]).actions[0], expected) < 1e-5


def test_prefetching_is_only_a_hint(running):
    engine, plain, made_up = running
    a, b, c = made_up(3, 9, 1), made_up(2, 9, 2), made_up(1, 9, 3)
    for likely, batch in (([a, b], [a, b]), ([a, b], [b, a]), ([b, c], [b, a, c]), ([], [a])):
        if likely:
            engine.prefetch(likely)
        for item, actions in zip(batch, engine.run(batch).actions, strict=True):
            assert reference.relative_error(actions, plain.sample(item)) < 1e-5


@pytest.mark.parametrize("name", ["lerobot_pi0", "lerobot_pi0_fast"])
def test_stages_survive_the_rehearsal_before_a_capture(name, monkeypatch):
    """It comes before any batch is loaded."""
    monkeypatch.setattr("pi0_model.engine.engine.capture", lambda stage, **_: stage)
    checkpoint = reference.open_reference(name, num_steps=1, max_prompt_tokens=32)
    model, _ = checkpoint.load_model(torch.device("cpu"), torch.float32)
    plan = Plan("captured", {}, graphs=True)
    assert startup.start_engine(model, checkpoint.recipe, max_batch=2, plan=plan).plan == plan


def test_black_slots_are_encoded_once_and_padding_siglip_changes_nothing():
    model, recipe = load("lerobot_pi0")
    cameras = tuple(dataclasses.replace(c, use="required") for c in recipe.cameras[:2])
    recipe = dataclasses.replace(recipe, cameras=cameras, black_slots=(1,))
    plan = Plan("padded", {"vision": ("padded",)})
    engine = startup.start_engine(model, recipe, max_batch=2, plan=plan)
    vision, encoded = engine.workspace.sampler.model.vision, []
    assert (model.sizes.vision.mlp_width, len(vision.blocks[0].up.bias)) == (96, 128)
    vision.register_forward_pre_hook(lambda _, arguments: encoded.append(len(arguments[0])))
    items = [made_up_input(recipe, model.sizes, 3, 9, seed) for seed in (1, 2)]
    engine.prefetch(items[::-1])
    for item, actions in zip(items, engine.run(items).actions, strict=True):
        assert reference.relative_error(actions, Sampler(model, recipe).sample(item)) < 1e-5
    assert encoded == [4]


def test_costs_are_recent_medians_and_scale_to_buckets_that_have_not_run():
    costs = CostTable(image_tokens=256)
    for seconds in (9.0, 1.0, 2.0):
        costs.record(Bucket(1, 1, 16), seconds)
    assert (costs.seconds(Bucket(1, 1, 16)), costs.seconds(Bucket(4, 1, 16))) == (2.0, 8.0)


def test_compiling_after_warm_up_is_an_error():
    model, recipe = load("lerobot_pi0")
    engine = startup.start_engine(model, recipe, compile=True)
    block = engine.workspace.sampler.model.expert.blocks[0]
    block.gate_up.weight = torch.nn.Parameter(block.gate_up.weight.double(), requires_grad=False)
    with pytest.raises(RuntimeError, match="recompile"):
        engine.run([made_up_input(recipe, model.sizes, 1, 5)])


def test_the_cpus_fused_attention():
    torch.manual_seed(0)
    queries, cache = torch.randn(2 * 3, 4 * 16), torch.randn(2, 2, 30, 16)
    for first in (None, torch.tensor([0, 0, 7])):
        arguments = (queries, cache, first, torch.tensor([30, 11]))
        torch.testing.assert_close(onednn.attend(*arguments), PLAIN.attend(*arguments))


def test_requests_are_padded_to_a_near_bucket():
    model, recipe = load("lerobot_pi05")
    buckets = Buckets.covering(recipe, max_batch=6)
    assert (buckets.batches, buckets.texts[-1]) == ((1, 2, 4, 6), 200)
    items = [made_up_input(recipe, model.sizes, *shape) for shape in ((1, 65), (2, 9), (1, 64))]
    assert buckets.nearest(*Bucket.of(items)) == Bucket(batch=4, cameras=2, text=80)


@pytest.mark.parametrize(("wide", "expected"), [(512, 1), (1, 2)], ids=["small", "large"])
def test_only_a_large_model_takes_every_core(wide, expected, monkeypatch, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)
    monkeypatch.setattr(device, "_WIDE", wide)
    model, recipe = load("lerobot_pi0")
    engine, threads = startup.start_engine(model, recipe), []
    monkeypatch.setattr(
        engine.workspace, "denoise", lambda *_: threads.append(torch.get_num_threads())
    )
    engine.run([made_up_input(recipe, model.sizes, 1, 5)])
    assert (threads, torch.get_num_threads()) == ([expected], 2)
