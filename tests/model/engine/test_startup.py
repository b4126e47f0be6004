"""Which path is served, and what becomes of the caller's weights."""

import sysconfig
import weakref
from dataclasses import replace

import pytest
import torch

from pi0_model.backends import compiled, onednn
from pi0_model.backends.backend import Target
from pi0_model.checkpoint.load import open_checkpoint
from pi0_model.engine.made_up import made_up_input
from pi0_model.engine.paths import paths
from pi0_model.engine.startup import start_engine
from pi0_model.errors import SetupError
from pi0_model.sampling.flow import Sampler
from testkit import full_size, reference


@pytest.fixture(scope="module")
def demo():
    return open_checkpoint("demo")


def load(demo):
    return demo.load_model(torch.device("cpu"), torch.float32)[0]


def test_a_compiled_path_that_disagrees_is_refused(demo, monkeypatch):
    def slightly_wrong(self, below, *_):
        return replace(below, gated_mlp=lambda *arguments: below.gated_mlp(*arguments) * 1.05)

    monkeypatch.setattr(compiled.Compiled, "ops", slightly_wrong)
    with pytest.raises(SetupError, match=r"differs from the plain one.*--no-compile"):
        start_engine(load(demo), demo.recipe, compile=True)


@pytest.mark.parametrize("wrong", [False, True])
def test_weights_that_are_handed_over_are_never_held_twice(demo, wrong, monkeypatch):
    loaded = []

    def load_watched():
        assert all(model() is None for model, _ in loaded)
        model = load(demo)
        loaded.append((weakref.ref(model), weakref.ref(model.language.blocks[0].down.weight)))
        return model

    if wrong:
        monkeypatch.setattr(onednn, "_gated_mlp", lambda *a, mlp=onednn._gated_mlp: mlp(*a) * 1.05)
    engine = start_engine(load_watched, demo.recipe)
    assert loaded[0][1]() is None and len(loaded) == 1 + wrong
    if wrong:
        assert engine.plan.name == "eager" and "differs from the plain one" in engine.fallback
    else:
        assert (engine.plan.name, engine.fallback) == ("eager, prepacked weights", None)
    item = made_up_input(demo.recipe, demo.sizes, 2, 9)
    expected = Sampler(load(demo), demo.recipe).sample(item)
    assert reference.relative_error(engine.run([item]).actions[0], expected) < 1e-4


@pytest.mark.parametrize(
    ("compile", "names"),
    [
        (
            None,
            [
                "compiled, CUDA graphs, tuned kernels",
                "compiled, CUDA graphs",
                "CUDA graphs",
                "eager",
            ],
        ),
        (True, ["compiled, CUDA graphs, tuned kernels", "compiled, CUDA graphs"]),
        (False, ["CUDA graphs", "eager"]),
    ],
)
def test_a_gpus_paths(compile, names):
    checkpoint = full_size.in_memory("pi0", "meta")
    target = Target(checkpoint.sizes, torch.device("cuda"), torch.bfloat16)
    assert [plan.name for plan in paths(target, checkpoint.recipe, compile, fp8=False)] == names


def test_vision_is_in_fp8_on_every_path_or_on_none():
    checkpoint = full_size.in_memory("pi0", "meta")
    target = Target(checkpoint.sizes, torch.device("cuda"), torch.bfloat16)
    without, with_vision = (
        paths(target, checkpoint.recipe, None, **{option: True}) for option in ("fp8", "fp8_vision")
    )
    in_fp8 = ("fp8", "compiled", "triton-fp8-mlp", "triton")
    assert with_vision[0].backends["vision"] == ("padded", *in_fp8)
    assert with_vision[0].backends["prefix"] == without[0].backends["prefix"] == in_fp8
    assert without[0].backends["vision"] == ("padded", "compiled", "triton-mlp", "triton")
    assert all("fp8" in p.backends["prefix"] and "fp8" not in p.backends["vision"] for p in without)
    assert all("fp8" in plan.backends["vision"] for plan in with_vision)


def test_a_missing_compiler_or_header_is_named_with_its_package(demo, monkeypatch, tmp_path):
    gpu = Target(demo.sizes, torch.device("cuda"), torch.bfloat16)
    assert compiled.Compiled().diagnose(gpu) is None
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "no C compiler: run `apt install g++" in compiled.Compiled().diagnose(gpu)
    monkeypatch.setattr(sysconfig, "get_path", lambda _: tmp_path)
    monkeypatch.setattr(compiled, "compile_function", lambda _: (tmp_path / "g++").stat())
    with pytest.raises(SetupError, match=r"no C\+\+ compiler and no Python.h.* python3.\d+-dev"):
        start_engine(load(demo), demo.recipe, compile=True)
