"""Each Triton kernel against the plain operation that specifies it, in Triton's interpreter."""

import os
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from pi0_model.backends import fp8
from pi0_model.backends.backend import Target
from pi0_model.backends.registry import BACKENDS
from pi0_model.engine.buckets import Bucket, Buckets
from pi0_model.engine.comparison import differences, excess
from pi0_model.engine.engine import Engine
from pi0_model.engine.made_up import made_up_input, with_guide
from pi0_model.engine.paths import paths
from pi0_model.engine.plan import Plan
from pi0_model.engine.tuning import open_choices
from pi0_model.engine.weights import Weights
from pi0_model.engine.workspace import workspace_for
from pi0_model.network import ops
from pi0_model.network.gemma import rope_frequencies, rope_table
from pi0_model.network.model import Pi0
from pi0_model.sampling.flow import Flow, Sampler
from testkit import full_size, reference

if "TRITON_INTERPRET" not in os.environ:
    # The interpreter is set for the whole process, and would replace the GPU tests' kernels too.
    pytest.skip("beside a GPU, run these alone with TRITON_INTERPRET=1", allow_module_level=True)
pytest.importorskip("triton", reason="Triton is published for Linux only")

import triton.language as tl
from triton.runtime import interpreter

from pi0_model.backends.triton import launch, tiles
from pi0_model.backends.triton.programs import attention, products, rowwise
from pi0_model.backends.triton.tiles import CUBLAS, UNTILED, Tile

# A sigmoid of a large negative number, which is rightly zero.
pytestmark = pytest.mark.filterwarnings("ignore:overflow encountered in exp")

HEADS, HEAD_DIM, WIDTH = 8, 32, 64


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("tile", [Tile(64, 32, 128, 4), Tile(16, 16, 16, 2)])
@pytest.mark.parametrize(("batch", "tokens"), [(1, 50), (3, 7)])
@pytest.mark.parametrize("tma", [False, True])
def test_project_qkv(tile, batch, tokens, tma):
    tile = tile._replace(tma=tma)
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


def likeliest(candidates):
    return {op: options[0] for op, options in candidates.items()}


@pytest.mark.parametrize(
    ("kind", "batch", "around"), [("pi0", 1, 6), ("pi0", 16, 6), ("pi05", 2, 5)]
)
def test_a_full_size_euler_step_is_our_kernels_and_nothing_else(kind, batch, around, monkeypatch):
    class Counter(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if not (op.is_view or "empty" in op.name()):
                launched.append(op.name())
            return op(*args, **(kwargs or {}))

    for program in (p for m in (attention, products, rowwise) for p in vars(m).values()):
        if hasattr(program, "run"):
            monkeypatch.setattr(program, "run", lambda *_, **__: launched.append("ours"))
    kernels = BACKENDS["triton"].ops(ops.PLAIN, None, likeliest(tiles.for_expert(batch)))
    checkpoint, counts = full_size.in_memory(kind, "meta", layers=2), []
    model = checkpoint.load_model(torch.device("meta"), torch.bfloat16)[0]
    sampler = Sampler(model, checkpoint.recipe)
    with torch.device("meta"):
        point, lengths = torch.empty(batch, 50, 32), torch.empty(batch, dtype=torch.int64)
        flow = Flow(point, torch.empty(batch, 32), point, torch.empty(batch, 50))
    for steps in (1, 2):
        launched = []
        with Counter():
            sampler.denoise(flow, lengths, sampler.new_cache(batch, 872), kernels, steps=steps)
        counts.append((len(launched), launched.count("ours")))
    assert [two - one for one, two in zip(*counts, strict=True)] == [2 * 7 + around] * 2


@pytest.mark.parametrize(
    "tile", [Tile(64, 64, 128, 4), Tile(16, 32, 16, 2), Tile(32, 32, 16, 2, tail=16)]
)
@pytest.mark.parametrize("rows", [48, 51])
@pytest.mark.parametrize("tma", [False, True])
def test_gated_mlp(tile, rows, tma):
    tile = tile._replace(tma=tma)
    normed, weight = torch.randn(rows, WIDTH), torch.randn(2 * 48, WIDTH) / 4
    close(launch.gated_mlp(tile, normed, weight), ops.gated_mlp(normed, weight))


@pytest.mark.parametrize(
    "form",
    [
        CUBLAS,
        Tile(16, 32, 32, 2),
        *(Tile(16, 32, 32, 2, splits=8, tma=tma) for tma in (False, True)),
    ],
)
@pytest.mark.parametrize(("adaptive", "per_row"), [(False, False), (True, False), (True, True)])
def test_close_branch(form, adaptive, per_row):
    gate, scale, shift = torch.randn(3, 19, WIDTH) if per_row else torch.randn(3, WIDTH)
    arguments = (torch.randn(19, 192), torch.randn(WIDTH, 192), torch.randn(19, WIDTH))
    arguments += (gate, scale, shift) if adaptive else (None, scale, None)
    close(launch.close_branch(form, *arguments), ops.close_branch(*arguments))
    norming = arguments[2], *arguments[4:], torch.float32
    close(launch.norm(UNTILED, *norming), ops.norm(*norming))


def test_project():
    arguments = torch.randn(2, 11, WIDTH), torch.randn(48, WIDTH), torch.randn(48)
    close(launch.project(Tile(16, 32, 32, 2), *arguments), ops.PLAIN.project(*arguments))


@pytest.mark.parametrize(("bias", "activate"), [((48,), True), ((2, 11, 48), False)])
def test_embed_actions(bias, activate):
    arguments = torch.randn(2, 11, 32), torch.randn(48, 32), torch.randn(bias), activate
    close(launch.embed_actions(Tile(16, 64, 32, 1), *arguments), ops.embed_actions(*arguments))


@pytest.mark.parametrize(("gain", "clamps"), [(0, False), (2.5, False), (0, True)])
def test_euler_step(gain, clamps):
    (x, target, forced_point), velocity = torch.randn(3, 2, 5, 48), torch.randn(2, 6, 48)[:, :5]
    weights, forced = torch.randn(2, 5).relu(), torch.tensor([False, True]).view(2, 1, 1)
    ours, plain = (
        ops.EulerStep(0.7, 0.1, target, weights, gain, clamps, reached, forced, forced_point)
        for reached in torch.zeros(2, *x.shape)
    )
    close(launch.euler_step(UNTILED, x, velocity, ours), ops.euler_step(x, velocity, plain))
    close(ours.reached, plain.reached)


@pytest.mark.parametrize("head_dim", [4, 64, 72])
def test_vision_attend(head_dim):
    arguments = torch.randn(2 * 48, 3 * 2 * head_dim), 48, 2
    close(launch.vision_attend(Tile(64, 0, 64, 2), *arguments), ops.vision_attend(*arguments))


@pytest.mark.parametrize(
    "form", [CUBLAS, Tile(16, 32, 32, 2, splits=2), Tile(16, 32, 32, 2, tma=True)]
)
def test_siglips_mlp_at_a_width_that_is_no_power_of_two(form):
    opening = torch.randn(19, 48), torch.randn(96, 48) / 4, torch.randn(96)
    hidden = ops.vision_mlp(*opening)
    # On a CPU torch's epilogue has the other GELU, which differs by up to 5e-4.
    atol = 1e-3 if form == CUBLAS else 1e-4
    torch.testing.assert_close(launch.vision_mlp(form, *opening), hidden, rtol=1e-4, atol=atol)
    closing = torch.randn(48, 96), torch.randn(48), torch.randn(19, 48) + 9, *torch.randn(2, 48)
    close(
        launch.vision_close_mlp(form, hidden, *closing), ops.vision_close_branch(hidden, *closing)
    )


@pytest.fixture
def rounding_as_a_gpu(monkeypatch):
    """The interpreter's own casts do not round to nearest, and its bfloat16 product is wrong."""
    formats = {
        tl.float8e4nv: (fp8.FORMAT, torch.uint8),
        tl.bfloat16: (torch.bfloat16, torch.uint16),
        tl.float16: (torch.float16, torch.uint16),
        tl.float32: (torch.float32, torch.uint32),
    }

    def convert(array, source, target, rounding):
        values = torch.from_numpy(array.copy()).view(formats[source][0])
        return values.to(formats[target][0]).view(formats[target][1]).numpy()

    def dot(builder, a, b, *rest, own=interpreter.InterpreterBuilder.create_dot):
        a, b = (convert(x.data, x.dtype, tl.float32, None).view("float32") for x in (a, b))
        return own(builder, *(interpreter.TensorHandle(x, tl.float32) for x in (a, b)), *rest)

    monkeypatch.setattr(interpreter, "_convert_float", convert)
    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_dot", dot)


@pytest.mark.usefixtures("rounding_as_a_gpu")
@pytest.mark.parametrize("vision", [False, True])
@pytest.mark.parametrize("tma", [False, True])
def test_fp8_kernels_round_as_their_emulation_does(vision, tma):
    emulated = fp8.Fp8().ops(ops.PLAIN, Target(None, torch.device("cpu"), torch.bfloat16), {})
    opens, closes = ("vision_mlp", "vision_close_mlp") if vision else ("gated_mlp", "close_mlp")
    tile, width, mlp_width = Tile(16, 32, 32, 2, splits=2, tma=tma), 96 if vision else WIDTH, 512
    normed = torch.randn(19, width) * torch.logspace(-2, 2, 19)[:, None]
    normed[3] = 0
    up = torch.randn(mlp_width if vision else 2 * mlp_width, width) / 8
    up[130] *= 30  # an outlier, so that blocks differ in their scales
    opening = normed, fp8.quantized(up), *([torch.randn(mlp_width)] if vision else [])
    hidden, expected = getattr(launch, opens)(tile, *opening), getattr(emulated, opens)(*opening)
    torch.testing.assert_close(hidden.scales, expected.scales, rtol=1e-4, atol=0)
    assert (
        (hidden.dequantized() - expected.dequantized())
        .norm(dim=1)
        .le(
            2e-3 * expected.dequantized().norm(dim=1)  # FP8's own rounding is 3e-2
        )
        .all()
    )

    residual, (bias, scale, shift) = torch.randn(19, width), torch.randn(3, width)
    rest = (bias, residual, scale, shift) if vision else (residual, None, scale, None)
    closing = hidden, fp8.quantized(torch.randn(width, mlp_width) / 16), *rest
    actual, expected = getattr(launch, closes)(tile, *closing), getattr(emulated, closes)(*closing)
    size = expected[0].norm(dim=1, keepdim=True)
    torch.testing.assert_close(actual[0] / size, expected[0] / size)
    torch.testing.assert_close(actual[1], expected[1])


def with_small_images(name, **changes):
    """And short chunks, since the interpreter runs one program at a time."""
    checkpoint = reference.open_reference(name, num_steps=2, action_horizon=8, **changes)
    weights = checkpoint.load_model(torch.device("cpu"), torch.bfloat16)[0].state_dict()
    weights["vision.positions"] = weights["vision.positions"][:16]
    model = Pi0(
        replace(checkpoint.sizes, vision=replace(checkpoint.sizes.vision, tokens=16, heads=2))
    )
    model.load_state_dict(weights, assign=True)
    return model.requires_grad_(False), replace(checkpoint.recipe, image_size=56)


@pytest.mark.usefixtures("rounding_as_a_gpu")
@pytest.mark.parametrize(
    ("name", "mode", "in_fp8"),
    [("lerobot_pi0", "guided", False), ("lerobot_pi05", "trained", True)],
)
def test_a_gpus_fastest_path_agrees_with_the_plain_one(name, mode, in_fp8):
    """With the likeliest form of everything, in bfloat16, but neither compiled nor captured."""
    model, recipe = with_small_images(name, rtc_mode=mode, rtc_training_max_delay=2)
    sizes, bucket = model.sizes, Bucket(1, 1, 16)
    gpu = Target(sizes, torch.device("cuda"), torch.bfloat16)
    plan = paths(gpu, recipe, True, in_fp8)[0]
    tuned = tuple(replace(t, choice=likeliest(forms)) for t, forms in open_choices(plan, gpu, 1))
    backends = {s: tuple(n for n in names if n != "compiled") for s, names in plan.backends.items()}
    plan = Plan.from_json(Plan("kernels", backends, tuned=tuned).to_json())
    assert len(plan.tuned) == 5

    weights = Weights(lambda: model)
    item = with_guide(made_up_input(recipe, sizes, 1, 13))
    expected = Sampler(weights.plain(), recipe).trace(item)
    workspace = workspace_for(weights.for_plan(plan), recipe, bucket)
    (actual,) = Engine(workspace, Buckets((1,), (1,), (16,)), plan).trace([item], [expected])
    assert not excess(differences(actual, expected), plan.tolerance(torch.bfloat16))
