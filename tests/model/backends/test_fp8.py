"""FP8 on a CPU: the arithmetic is emulated, and the GPU's call is checked beside it."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from pi0_client import PolicyClient
from pi0_model.backends import compiled, fp8
from pi0_model.backends.backend import Target, Tolerance
from pi0_model.backends.registry import BACKENDS
from pi0_model.engine.plan import Plan
from pi0_model.errors import SetupError
from testkit import reference


def test_rows_of_any_size_keep_their_precision():
    torch.manual_seed(0)
    x = (torch.randn(4, 64) * torch.tensor([[0], [1e-6], [1], [1e6]])).bfloat16()
    weight = torch.randn(32, 64).bfloat16()
    actual, expected = fp8.linear(x, fp8.quantized(weight)).float(), x.float() @ weight.float().T
    assert not actual[0].any()
    assert ((actual - expected).norm(dim=1) / expected.norm(dim=1))[1:].max() < 0.06


@pytest.mark.skipif(torch.__version__ < "2.13", reason="no row scales on a CPU before torch 2.13")
def test_the_emulation_is_what_the_gpus_call_computes():
    torch.manual_seed(0)
    x, weight = (fp8.quantized(torch.randn(rows, 64) * torch.rand(rows, 1)) for rows in (21, 32))
    torch.testing.assert_close(fp8.product(x, weight), fp8.linear(x, weight))


def test_the_mlps_compile_whole_for_any_number_of_rows(monkeypatch):
    graphs, compile = [], torch.compile
    backend = lambda graph, _: graphs.append(graph) or graph  # noqa: E731
    monkeypatch.setattr(torch, "compile", lambda *a, **k: compile(*a, **k, backend=backend))
    monkeypatch.setitem(BACKENDS, "fp8", fp8.Fp8(emulates_kernels=False))  # as on a GPU
    monkeypatch.setattr(compiled, "compile_function", compiled.compile_function.__wrapped__)
    target = Target(None, torch.device("cpu"), torch.bfloat16)
    both = [
        Plan("", {"prefix": names}).ops(target, "prefix", 1)
        for names in (("fp8", "compiled"), ("fp8",))
    ]
    weights = [fp8.quantized(torch.randn(n, 32)) for n in (64, 32)]
    with torch.no_grad():
        for rows in (5, 9, 32):
            x, scale = torch.randn(rows, 32), torch.ones(32)
            results = [
                o.close_mlp(o.gated_mlp(x.bfloat16(), weights[0]), weights[1], x, None, scale, None)
                for o in both
            ]
            torch.testing.assert_close(*results)
            bias, closing = scale.bfloat16(), (x, scale, scale)
            results = [
                o.vision_close_mlp(
                    o.vision_mlp(x.bfloat16(), weights[1], bias), weights[1], bias, *closing
                )
                for o in both
            ]
            torch.testing.assert_close(*results)
    assert len(graphs) == 4


def test_a_server_says_that_it_is_on_and_stays_near_upstream(make_policy, serve, case):
    errors, fingerprints = {}, set()
    for on in (False, True):
        policy = make_policy(recipe=reference.AS_UPSTREAM, dtype="bfloat16", fp8=on)
        with serve(policy) as server, PolicyClient(server.address) as client:
            errors[on] = case.error(client.infer(**case.observation, noise=case.noise).actions)
            assert ("FP8" in client.describe().engine) == on
            fingerprints.add(client.describe().fingerprint)
    assert len(fingerprints) == 2
    assert errors[False] < errors[True] < reference.FP8_TOLERANCE


def test_batch_mates_change_nothing(make_policy, case):
    policy = make_policy(fp8=True, max_batch=2)
    item = case.prepare(policy.transforms)
    loud = replace(item, images=tuple(replace(i, pixels=i.pixels * 1e4) for i in item.images))
    alone, beside = (policy.engine.run([item, other]).actions[0] for other in (item, loud))
    np.testing.assert_array_equal(alone, beside)


def test_vision_is_in_fp8_only_if_asked_and_then_it_is_checked(make_policy, monkeypatch):
    def harmful(self, layer, plain, weight=fp8.Fp8.weight):
        return weight(self, layer, -plain if layer.endswith(".up") else plain)

    policy = make_policy(fp8_vision=True)
    assert policy.engine.plan.name == "eager, emulated FP8 with vision"
    assert policy.fingerprint.endswith("-fp8-vision")
    monkeypatch.setattr(fp8.Fp8, "weight", harmful)
    assert make_policy(fp8=True).engine.plan.name == "eager, emulated FP8"
    with pytest.raises(SetupError, match="with vision' differs from the plain one"):
        make_policy(fp8_vision=True)


def test_it_is_refused_where_it_changes_too_much_or_cannot_apply(make_policy, monkeypatch):
    with pytest.raises(SetupError, match="not with --dtype float32"):
        make_policy(fp8=True, dtype="float32")
    monkeypatch.setattr(Plan, "tolerance", lambda *_: Tolerance(1e-4, 1e-4))
    with pytest.raises(SetupError, match="FP8' differs from the plain one"):
        make_policy(fp8=True)
