"""Int8, on this processor's own 8-bit products."""

import os
import subprocess
import sys
import time
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch

from pi0_client import PolicyClient
from pi0_model.backends.backend import Target
from pi0_model.backends.int8 import backend, processor, products
from pi0_model.backends.registry import BACKENDS
from pi0_model.checkpoint.load import open_checkpoint
from pi0_model.engine.buckets import Buckets
from pi0_model.engine.check import Check
from pi0_model.engine.made_up import made_up_input
from pi0_model.engine.paths import paths
from pi0_model.engine.startup import start_engine
from pi0_model.errors import SetupError
from testkit import reference
from testkit.outliers import action_errors, with_outliers

CPU = torch.device("cpu")
HAS_INT8 = torch.cpu._is_vnni_supported()
pytestmark = needs_int8 = pytest.mark.skipif(not HAS_INT8, reason="no AVX-512 VNNI")


@pytest.fixture(scope="module")
def demo():
    checkpoint = open_checkpoint("demo")
    return checkpoint.load_model(CPU, torch.bfloat16)[0], checkpoint.recipe


def linear(x, weight):
    rows = products.rounded(products.rotated(x))
    return products.rescaled(products.product(rows, products.packed(weight), x.dtype)).float()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_rows_of_any_size_or_mean_keep_their_precision_and_a_bad_row_stays_bad(dtype):
    torch.manual_seed(0)
    x, weight = torch.randn(7, 200), torch.randn(512, 200)  # not a whole number of groups
    x[:4] *= torch.tensor([[1e-6], [1], [1e6], [0]])
    x[1] += 5
    x[5, 0], x[6, 0] = torch.nan, torch.inf
    actual, expected = linear(x.to(dtype), weight), x @ weight.T
    assert ((actual - expected).norm(dim=1) / expected.norm(dim=1))[[0, 1, 2, 4]].max() < 0.015
    assert not actual[3].any() and not actual[5:].isfinite().any()


def test_rotation_keeps_outliers_from_coarsening_a_row(monkeypatch):
    torch.manual_seed(0)
    x, weight = torch.randn(16, 4096), torch.randn(256, 4096)
    x[:, 7] = 30
    error = reference.relative_error(linear(x, weight), x @ weight.T)
    monkeypatch.setattr(products, "rotated", lambda x: x)
    assert error < 0.02 and reference.relative_error(linear(x, weight), x @ weight.T) > 0.05


@pytest.mark.parametrize("cancelled", [False, True])
def test_outliers_leave_every_action_dimension_near_bfloat16s_in_int8_and_fp8(case, cancelled):
    checkpoint = reference.open_reference("lerobot_pi0")
    errors = action_errors(
        lambda: with_outliers(checkpoint.load_model(CPU, torch.bfloat16)[0], 32, cancelled),
        checkpoint.recipe,
        [case.prepare(checkpoint.transforms())],
    )
    assert all(0 < by_dimension.max() < 2e-2 for by_dimension in errors.values()), errors


def test_a_server_says_that_it_is_on_and_stays_near_upstream(make_policy, serve, case):
    errors, fingerprints = {}, {}
    for on in (False, True):
        policy = make_policy(recipe=reference.AS_UPSTREAM, int8=on, compile=False)
        with serve(policy) as server, PolicyClient(server.address) as client:
            errors[on] = case.error(client.infer(**case.observation, noise=case.noise).actions)
            assert ("int8" in client.describe().engine) == on
            fingerprints[on] = client.describe().fingerprint
    assert fingerprints[True] == f"{fingerprints[False]}-int8"
    assert errors[False] < errors[True] < 2e-2


@pytest.mark.parametrize("loudness", [1e4, np.nan])
def test_batch_mates_change_nothing(make_policy, case, loudness):
    policy = make_policy(int8=True, compile=False, dtype="bfloat16", max_batch=2)
    item = case.prepare(policy.transforms)
    images = tuple(replace(image, pixels=image.pixels * loudness) for image in item.images)
    loud = replace(item, images=images, noise=item.noise * loudness)
    alone, beside = (policy.engine.run([item, other]).actions[0] for other in (item, loud))
    np.testing.assert_array_equal(alone, beside)


def test_the_demo_passes_the_check_with_its_mlps_in_slices(demo, monkeypatch):
    model, recipe = demo
    monkeypatch.setattr(backend, "_SLICE", 96)  # of 128 columns
    engine = start_engine(model, recipe, int8=True, compile=False)
    for seed in range(5):
        check = Check(model, recipe, Buckets.covering(recipe, 1), every_bucket=False, seed=seed)
        assert min(check.warm_and_verify(engine)) > 0


def test_exact_guidance_still_gets_its_gradients(demo):
    model, recipe = demo
    engine = start_engine(model, replace(recipe, rtc_mode="exact"), int8=True, compile=False)
    assert engine.plan.backends == {"vision": ("int8",), "prefix": ("int8",), "denoise": ()}


def test_no_shape_compiles_after_start_up(demo, monkeypatch):
    model, recipe = demo
    graphs, compile = [], torch.compile
    record = lambda graph, _: graphs.append(graph) or graph  # noqa: E731
    monkeypatch.setattr(torch, "compile", lambda *a, **k: compile(*a, **k, backend=record))
    monkeypatch.setattr(backend, "compile_function", cache(backend.compile_function.__wrapped__))
    engine = start_engine(model, recipe, int8=True, max_batch=4)
    assert engine.plan.name == "compiled, int8" and graphs
    graphs.clear()
    for batch, cameras, tokens in engine.buckets.largest_first():
        engine.run([made_up_input(recipe, model.sizes, cameras, tokens)] * batch)
    assert not graphs


def test_it_runs_eagerly_without_a_compiler(demo, monkeypatch, tmp_path):
    model, recipe = demo
    monkeypatch.setenv("PATH", str(tmp_path))
    plans = paths(Target(model.sizes, CPU, torch.bfloat16), recipe, None, fp8=False, int8=True)
    assert [plan.name for plan in plans] == ["eager, int8"]


def test_it_is_refused_on_a_gpu_and_with_fp8(demo):
    model, recipe = demo
    with pytest.raises(SetupError, match="--int8 is for a CPU"):
        BACKENDS["int8"].require(Target(model.sizes, torch.device("cuda"), torch.bfloat16))
    with pytest.raises(SetupError, match=r"one of --int8.* and --fp8"):
        start_engine(model, recipe, int8=True, fp8=True)


def test_it_is_refused_where_it_is_slower(demo, monkeypatch):
    product = products.product
    monkeypatch.setattr(products, "product", lambda *a: time.sleep(0.3) or product(*a))
    monkeypatch.setattr(processor, "_MOST_SECONDS", 0)
    with pytest.raises(SetupError, match="--int8 would be slower"):
        start_engine(*demo, int8=True)


def test_it_is_refused_without_vnni():
    code = f"import {processor.__name__} as p; p.require_fast_and_exact(p.torch.float32)"
    without = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}
    result = subprocess.run([sys.executable, "-c", code], env=without, capture_output=True)
    assert b"8-bit sums overflow" in result.stderr
