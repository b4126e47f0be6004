"""Every tensor is used or known to be unused, and a damaged file is refused by name."""

import json
import re
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from pi0_model.checkpoint import stored
from pi0_model.checkpoint.layout import infer_sizes, parts_by_parameter
from pi0_model.checkpoint.safetensors_file import in_our_layout
from pi0_model.checkpoint.weights import build_model, read_parameters
from pi0_model.engine.buckets import Buckets
from pi0_model.engine.plan import Plan
from pi0_model.engine.weights import Weights
from pi0_model.engine.workspace import workspace_for
from pi0_model.errors import SetupError
from pi0_model.network.ops import PLAIN
from testkit import full_size, reference

CPU, META = torch.device("cpu"), torch.device("meta")
PALIGEMMA = "model.paligemma_with_expert.paligemma."
EMBEDDING, HEAD = (
    f"{PALIGEMMA}model.language_model.embed_tokens.weight",
    f"{PALIGEMMA}lm_head.weight",
)


def full_size_model(kind):
    tensors = in_our_layout(full_size.stored_tensors(kind, "meta"), kind)
    return tensors, build_model(infer_sizes(kind, tensors, 16), tensors, META, torch.bfloat16)[0]


@pytest.mark.parametrize("kind", ["pi0", "pi05", "pi0_fast"])
def test_every_full_size_tensor_is_accounted_for(kind):
    listing = json.loads((reference.DATA / "full_size" / f"lerobot_{kind}.json").read_text())
    tensors, model = full_size_model(kind)
    used = {
        tensors[entry.name].name
        for parts in parts_by_parameter(model.sizes).values()
        for entry in parts
    }
    last_layer = f"{PALIGEMMA}model.language_model.layers.17."
    after_keys_and_values = (
        *("self_attn.q_proj", "self_attn.o_proj", "post_attention_layernorm"),
        *("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"),
    )
    unused = {
        *listing["saved_but_unused"],
        *(f"{last_layer}{n}.weight" for n in after_keys_and_values if kind != "pi0_fast"),
    }
    assert listing["tensors"].keys() - used == unused
    values = sum(np.prod(listing["tensors"][name]["shape"]) for name in used)
    assert sum(parameter.numel() for parameter in model.parameters()) == values


@pytest.mark.parametrize("fp8", [False, True])
def test_full_size_work_is_the_minimum_and_never_reads_the_device(editable, fp8):
    """On the meta device, any read of a value on the host raises."""
    model, recipe = full_size_model("pi0")[1], editable().open().recipe
    plan, weights = Plan("counted", {"prefix": ("fp8",) * fp8}), Weights(lambda: model)
    model = weights.for_plan(plan)
    bucket = Buckets.covering(recipe, 1).nearest(batch=1, cameras=3, tokens=20)
    workspace, padding = workspace_for(model, recipe, bucket), (768 + bucket.text) / (768 + 20)
    teraflops = []
    for stage in (
        lambda: workspace.vision(3, PLAIN),
        lambda: workspace.prefix(bucket, plan.ops(weights.target, "prefix", 1)),
        lambda: workspace.denoise(1, 3, PLAIN),
    ):
        with FlopCounterMode(display=False) as counter:
            stage()
        teraflops.append(counter.get_total_flops() / 1e12)
    assert teraflops == pytest.approx([0.66, 3.04 * padding, 0.37], rel=0.03)
    assert padding < 1.02


@pytest.mark.parametrize("name", ["lerobot_pi0", "lerobot_pi05"])
def test_any_missing_or_misshapen_tensor_is_named(editable, name):
    checkpoint = editable(name).open()
    kind, tensors = checkpoint.recipe.policy, checkpoint.tensors
    for key, tensor in tensors.items():
        with pytest.raises(SetupError, match=re.escape(f"missing tensor {key}")):
            infer_sizes(kind, {k: t for k, t in tensors.items() if k != key}, 16)
        shapes = [(*tensor.shape, 1), tensor.shape[:-1]]
        if key != "state_proj.weight":  # the only witness of the state's width
            shapes.append((*tensor.shape[:-1], tensor.shape[-1] + 1))
        for shape in shapes:
            with pytest.raises(SetupError, match=re.escape(tensor.name) + " has shape"):
                infer_sizes(kind, tensors | {key: replace(tensor, shape=shape)}, 16)


@pytest.mark.parametrize(
    "extra",
    [
        "model.memory_proj.weight",
        f"{PALIGEMMA}model.language_model.layers.3.mlp.up_proj.weight",
        f"{PALIGEMMA}model.language_model.layers.0.self_attn.q_proj.lora_A.weight",
        "action_in_proj.weight",
    ],
)
def test_an_extra_tensor_is_named(editable, extra):
    copy = editable()
    with copy.tensors() as tensors:
        tensors[extra] = torch.zeros(2)
    with pytest.raises(SetupError, match=re.escape(extra)):
        copy.open()


@pytest.mark.parametrize(
    ("spoil", "cause"), [(lambda t: t * torch.nan, "not finite"), (lambda t: t.char(), "I8")]
)
def test_unusable_values_are_named(editable, spoil, cause):
    copy = editable()
    with copy.tensors() as tensors:
        tensors[EMBEDDING] = spoil(tensors[EMBEDDING])
    with pytest.raises(SetupError, match=f"embed_tokens.*{cause}"):
        copy.open().load_model(META, torch.float32)


@pytest.mark.parametrize("keep", [None, 0, 5, 2000, -1])
def test_a_missing_or_cut_file_is_named(editable, keep):
    copy = editable()
    weights = copy.folder / "model.safetensors"
    weights.unlink() if keep is None else weights.write_bytes(weights.read_bytes()[:keep])
    with pytest.raises(SetupError, match=r"model\.safetensors is (missing|cut short)"):
        copy.open()


def test_a_file_that_is_saved_again_in_mid_load_is_refused(editable):
    copy = editable()
    checkpoint = copy.open()
    with copy.tensors() as tensors:
        tensors[EMBEDDING] += 1
    with pytest.raises(SetupError, match="changed while"):
        checkpoint.load_model(CPU, torch.float32)


def older_transformers(name):
    name = name.replace("paligemma.model.language_model.", "paligemma.language_model.model.")
    name = name.replace("paligemma.lm_head", "paligemma.language_model.lm_head")
    return name.replace("paligemma.model.", "paligemma.")


@pytest.mark.parametrize("name", ["lerobot_pi0", "lerobot_pi05"])
@pytest.mark.parametrize(
    "rename",
    [
        pytest.param(lambda n: None if n == HEAD else n, id="embedding only"),
        pytest.param(lambda n: {HEAD: None, EMBEDDING: HEAD}.get(n, n), id="head only"),
        pytest.param(lambda n: n.removeprefix("model."), id="no prefix"),
        pytest.param(older_transformers, id="transformers before 4.52"),
        pytest.param(lambda n: n.replace(".vision_model.", "."), id="flat vision tower"),
    ],
)
def test_other_spellings_give_the_same_model(editable, name, rename):
    copy = editable(name)
    expected, fingerprint = copy.open().load_model(CPU, torch.float32)
    with copy.tensors() as tensors:
        renamed = {rename(key): tensor for key, tensor in tensors.items() if rename(key)}
        tensors.clear()
        tensors.update(renamed)
    model, same = copy.open().load_model(CPU, torch.float32)
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert same == fingerprint


def test_loading_goes_straight_to_the_dtype_with_no_random_values(editable, monkeypatch):
    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and not result.is_meta:
                made.append((op, result.dtype, result.shape))
            return result

    made, checkpoint = [], editable().open()
    monkeypatch.setattr(  # the recorder sees only this thread
        "pi0_model.checkpoint.weights.read_parameters", partial(read_parameters, in_parallel=False)
    )
    with Recorder():
        model, _ = checkpoint.load_model(CPU, torch.bfloat16)
    assert not [op for op, _, _ in made if torch.Tag.nondeterministic_seeded in op.tags]
    assert {dtype for _, dtype, shape in made if shape == model.embedding.shape} == {torch.bfloat16}
    assert model.action_out.weight.dtype == model.expert.norms[0].weight.dtype == torch.float32


def test_shards_and_a_critic_give_the_same_policy(editable):
    copy = editable("openpi_pi05_droid_pytorch")
    expected = copy.open().load_model(META, torch.float32)[1]
    tensors = load_file(copy.folder / "model.safetensors")
    tensors["value_head.mlp.0.weight"] = torch.ones(2, 3)
    shards = {name: f"model-{i % 3}.safetensors" for i, name in enumerate(tensors)}
    for shard in set(shards.values()):
        save_file({n: t for n, t in tensors.items() if shards[n] == shard}, copy.folder / shard)
    (copy.folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    for name in ("model.safetensors", "config.json"):
        (copy.folder / name).unlink()
    copy.write_recipe(rope_frequencies="exact")
    assert copy.open().load_model(META, torch.float32)[1] == expected

    (copy.folder / "model-1.safetensors").unlink()
    with pytest.raises(SetupError, match=r"model-1\.safetensors is missing"):
        copy.open()
    with copy.json("model.safetensors.index.json") as index:
        index["weight_map"]["x"] = "../other/model.safetensors"
    with pytest.raises(SetupError, match="outside its folder"):
        copy.open()


def test_lerobots_sharded_training_format_names_its_converter(editable):
    copy = editable()
    (copy.folder / "model.safetensors").unlink()
    (copy.folder / "pytorch_model_fsdp_0").mkdir()
    with pytest.raises(SetupError, match="lerobot-convert-dcp --checkpoint_dir="):
        copy.open()


def test_values_that_were_read_outlive_their_file(editable):
    """A memory map of them would end the process with SIGBUS."""
    copy = editable()
    (piece,) = copy.open().tensors["language.embed_tokens.weight"].pieces
    values = piece.read()
    (copy.folder / "model.safetensors").write_bytes(b"")
    assert values.isfinite().all()
    with pytest.raises(SetupError, match="changed while"):
        piece.read()


@pytest.mark.parametrize("name", ["lerobot_pi05", "lerobot_pi0_lora"])
def test_tensors_of_many_pieces_give_the_same_model(monkeypatch, name):
    expected = reference.open_reference(name).load_model(CPU, torch.float32)[0]
    monkeypatch.setattr(stored, "PIECE_VALUES", 700)
    model = reference.open_reference(name).load_model(CPU, torch.float32)[0]
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=1e-6, atol=1e-7)
