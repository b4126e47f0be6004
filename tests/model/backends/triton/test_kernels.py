"""Each Triton kernel against the plain operation that specifies it, in Triton's interpreter.

The interpreter's bfloat16 product is wrong, so these run in float32. `benchmarks.gpu` checks
bfloat16 on a GPU.
"""

import json
import os
import subprocess
import sys
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import pytest
import torch
from packaging.version import Version
from torch.utils._python_dispatch import TorchDispatchMode

from pi0_model.engine.plan import Plan, Tuned
from pi0_model.engine.startup import start_engine
from pi0_model.network import ops
from pi0_model.network.gemma import Block, Span, rope_frequencies, rope_table
from pi0_model.network.sizes import GemmaSizes
from testkit import reference

if torch.cuda.is_available() and "TRITON_INTERPRET" not in os.environ:
    # The interpreter is set for the whole process, and would replace the GPU tests' kernels too.
    pytest.skip("beside a GPU, run these alone with TRITON_INTERPRET=1", allow_module_level=True)
os.environ["TRITON_INTERPRET"] = "1"
pytest.importorskip("triton", reason="Triton is published for Linux only")

from pi0_model.backends.triton import launch, tiles
from pi0_model.backends.triton.backend import Triton
from pi0_model.backends.triton.launch import Tile

HEADS, HEAD_DIM, WIDTH = 8, 32, 64


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("tile", [Tile(64, 32, 128, 4), Tile(16, 16, 16, 2)])
@pytest.mark.parametrize(("batch", "tokens"), [(1, 50), (3, 7)])
def test_project_qkv(tile, batch, tokens):
    normed = torch.randn(batch * tokens, WIDTH)
    weight = torch.randn((HEADS + 2) * HEAD_DIM, WIDTH)
    rope = rope_table(torch.randint(900, (batch, tokens)), rope_frequencies(HEAD_DIM))
    cache = torch.randn(2, batch, 80, HEAD_DIM)
    expected_cache = cache.clone()
    expected = ops.project_qkv(normed, weight, rope, expected_cache[:, :, 5:])
    close(launch.project_qkv(tile, normed, weight, rope, cache[:, :, 5:]), expected)
    close(cache, expected_cache)


@pytest.mark.parametrize("splits", [1, 3, 16])
@pytest.mark.parametrize("first", [None, torch.tensor([0, 0, 0, 0, 40])])
def test_attend_with_ragged_lengths(splits, first):
    queries = torch.randn(3 * 5, HEADS * HEAD_DIM)
    cache, end = torch.randn(2, 3, 120, HEAD_DIM)[:, :, 9:110], torch.tensor([101, 41, 64])
    actual = launch.attend(Tile(32, 0, 16, 2, splits=splits), queries, cache, first, end)
    close(actual, ops.attend(queries, cache, first, end))


@pytest.mark.parametrize("splits", [1, 3, 16])
def test_close_attention_with_ragged_lengths(splits):
    queries, first = torch.randn(3 * 6, HEADS * HEAD_DIM), torch.tensor([0, 0, 0, 0, 0, 40])
    attending = queries, torch.randn(2, 3, 101, HEAD_DIM), first, torch.tensor([101, 41, 64])
    closing = torch.randn(WIDTH, HEADS * HEAD_DIM), torch.randn(18, WIDTH), *torch.randn(3, WIDTH)
    pair = Tile(64, 0, 16, 2, splits=splits), Tile(16, 32, 16, 2)
    expected = ops.close_branch(ops.attend(*attending), *closing)
    close(launch.close_attention(pair, *attending, *closing), expected)


@pytest.mark.parametrize("batch", [1, 2, 8, 16])
def test_a_full_size_expert_layer_is_seven_kernels_and_nothing_else(batch, monkeypatch):
    class Counter(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if not (op.is_view or "empty" in op.name()):
                launched.append(op.name())
            return op(*args, **(kwargs or {}))

    launched = []
    for name, program in vars(launch.programs).items():
        if hasattr(program, "run"):
            monkeypatch.setattr(program, "run", lambda *_, name=name, **__: launched.append(name))
    kernels = Triton().ops(ops.PLAIN, None, {op: t[0] for op, t in tiles.for_expert(batch).items()})
    with torch.device("meta"):
        block, x = Block(GemmaSizes(1024, 18, 4096, 8, 256)), torch.empty(batch * 50, 1024)
        span = Span(torch.empty(len(x), 2, 128), None, torch.empty(batch, dtype=torch.int64))
        norms, cache = [ops.Modulation(*torch.empty(3, 1024))] * 3, torch.empty(2, batch, 872, 256)
    with Counter():
        block(x, x, norms, cache, span, kernels)
    assert len(launched) == 7 and all(hasattr(launch.programs, name) for name in launched)


@pytest.mark.parametrize("tile", [Tile(64, 64, 128, 4), Tile(16, 32, 16, 2)])
def test_gated_mlp(tile):
    normed, weight = torch.randn(51, WIDTH), torch.randn(2 * 48, WIDTH) / 4
    close(launch.gated_mlp(tile, normed, weight), ops.gated_mlp(normed, weight))


@pytest.mark.parametrize("splits", [1, 8])
@pytest.mark.parametrize(("adaptive", "per_row"), [(False, False), (True, False), (True, True)])
def test_close_branch(splits, adaptive, per_row):
    gate, scale, shift = torch.randn(3, 19, WIDTH) if per_row else torch.randn(3, WIDTH)
    arguments = (torch.randn(19, 192), torch.randn(WIDTH, 192), torch.randn(19, WIDTH))
    arguments += (gate, scale, shift) if adaptive else (None, scale, None)
    actual = launch.close_branch(Tile(16, 32, 32, 2, splits=splits), *arguments)
    close(actual, ops.close_branch(*arguments))


def test_project():
    arguments = torch.randn(2, 11, WIDTH), torch.randn(48, WIDTH), torch.randn(48)
    close(launch.project(Tile(16, 32, 32, 2), *arguments), ops.PLAIN.project(*arguments))


def test_an_engine_of_kernels_passes_the_start_up_check():
    checkpoint = reference.open_reference("lerobot_pi0", num_steps=1, max_prompt_tokens=16)
    recipe = replace(checkpoint.recipe, cameras=checkpoint.recipe.cameras[:1])
    first_tiles = {op: options[0] for op, options in tiles.for_expert(1).items()}
    plan = Plan(
        "kernels", {"denoise": ("triton",)}, tuned=(Tuned("denoise", 1, "triton", first_tiles),)
    )
    model, _ = checkpoint.load_model(torch.device("cpu"), torch.float32)
    assert start_engine(model, recipe, plan=Plan.from_json(plan.to_json())).plan == plan


@pytest.mark.parametrize(("capability", "kibibytes"), [(80, 163), (89, 99), (90, 227), (110, 227)])
def test_kernels_compile_at_real_sizes_and_fit_shared_memory(capability, kibibytes):
    if capability == 110 and Version(version("triton")) < Version("3.8"):
        pytest.skip("Triton compiles for Jetson Thor from 3.8 on")
    script = Path(__file__).with_name("compile_kernels.py")
    compiling = os.environ | {"TRITON_INTERPRET": "0"}
    output = subprocess.check_output([sys.executable, script, str(capability)], env=compiling)
    for name, needs in json.loads(output).items():
        assert (max if capability == 90 else min)(needs) <= kibibytes * 1024, name
