"""openpi's JAX weights: every layout of the files, LoRA, and damage."""

import json
import math
import shutil

import pytest
import torch

from pi0_model.checkpoint import stored
from pi0_model.checkpoint.layout import infer_sizes, parts_by_parameter
from pi0_model.checkpoint.openpi import jax_names, orbax
from pi0_model.checkpoint.safetensors_file import in_our_layout
from pi0_model.checkpoint.stored import StoredTensor
from pi0_model.errors import SetupError
from testkit import reference
from testkit.orbax_files import create_arrays

CPU = torch.device("cpu")
LORA, LAYERS = "openpi_pi0_libero_lora", "PaliGemma/llm/layers/"


def weights_of(copy):
    return copy.open().load_model(CPU, torch.float32)[0].state_dict()


def rewrite(copy, edit=lambda arrays: None, chunks=list, **layout):
    old = orbax.Arrays(copy.folder / "params")
    values = {name: old.read(name).float().numpy() for name in old.shapes}
    edit(values)
    shutil.rmtree(copy.folder / "params")
    shapes = {name: array.shape for name, array in values.items()}
    arrays = create_arrays(copy.folder / "params", shapes, chunks, **layout)
    for write in [array.write(values[name]) for name, array in arrays.items()]:
        write.result()


def uneven_halves(shape):
    return [side // 2 + 1 if side > 2 else 1 for side in shape]


@pytest.mark.parametrize(
    "layout",
    [
        *({"suffix": False}, {"ocdbt": False}, {"chunks": uneven_halves}),
        *({"zarr3": True}, {"zarr3": True, "chunks": uneven_halves}),
    ],
)
def test_every_layout_gives_the_same_weights(editable, monkeypatch, layout):
    copy = editable(LORA)
    expected = weights_of(copy)
    rewrite(copy, **layout)
    monkeypatch.setattr(stored, "PIECE_VALUES", 1500)  # several to a layer, as at full size
    monkeypatch.setattr(orbax, "_READ_BYTES", 20_000)
    torch.testing.assert_close(weights_of(copy), expected, rtol=1e-6, atol=1e-7)


def test_openpis_own_encoding_is_decompressed_once_and_never_whole(editable, monkeypatch):
    checkpoint, started = editable("openpi_pi05_droid").open(), []
    start = orbax._StreamedChunk._start_over
    monkeypatch.setattr(
        orbax._StreamedChunk, "_start_over", lambda c: started.append(c) or start(c)
    )
    monkeypatch.delattr(orbax.Arrays, "read")
    checkpoint.load_model(CPU, torch.float32)
    assert (
        len(started) == len(set(started)) == len({t.name for t in checkpoint.tensors.values()}) - 1
    )


def test_a_folder_that_is_saved_again_in_mid_load_is_refused(editable):
    copy = editable("openpi_pi05_droid")
    checkpoint = copy.open()
    rewrite(copy, ocdbt=False)
    with pytest.raises(SetupError, match="changed while"):
        checkpoint.load_model(CPU, torch.float32)


def test_other_encodings_read_each_chunk_once_with_the_largest_first(editable, monkeypatch):
    copy, reads, read = editable("openpi_pi05_droid"), [], orbax.Arrays.read
    rewrite(copy, chunks=lambda shape: [*shape[:-1], shape[-1] // 2], zarr3=True)
    monkeypatch.setattr(orbax.Arrays, "read", lambda *call: reads.append(call[1:]) or read(*call))
    weights_of(copy)
    assert len(reads) == len(set(map(repr, reads))) > 80
    sizes = [math.prod(span.stop - span.start for span in block) for _, block in reads]
    assert sizes == sorted(sizes, reverse=True)


def test_lora_is_merged_whatever_the_config_says_and_scaled_in_attention_only(editable):
    copy = editable(LORA)
    merged = weights_of(copy)
    plain = copy.open(config="pi0_libero").load_model(CPU, torch.float32)[0].state_dict()
    torch.testing.assert_close(plain, merged, rtol=0, atol=0)
    copy.write_recipe(lora_scale=0)
    changed = {name for name, value in weights_of(copy).items() if not value.equal(merged[name])}
    assert {name.split(".")[-2] for name in changed} == {"qkv", "out", "last_kv"}


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda a: a.pop("state_proj/bias"), "missing tensor state_proj.bias"),
        (lambda a: a.update(value_head=a["state_proj/bias"]), "unexpected tensor value_head"),
        (lambda a: a.pop(f"{LAYERS}mlp/linear_lora_b"), "unexpected tensor .*linear_lora_a"),
        (lambda a: a.update({"state_proj/kernel": a["state_proj/bias"]}), "state_proj/kernel has"),
        (lambda a: a.update({f"{LAYERS}mlp/linear_lora_b": a["state_proj/bias"]}), "do not fit"),
        (lambda a: a["action_in_proj/kernel"].fill(float("nan")), "action_in_proj/kernel holds"),
    ],
)
def test_a_wrong_array_is_named(editable, edit, cause):
    copy = editable(LORA)
    rewrite(copy, edit, ocdbt=False)
    with pytest.raises(SetupError, match=cause):
        weights_of(copy)


@pytest.mark.parametrize("damage", ["cut", "deleted", "absent chunk", "no metadata"])
def test_damaged_files_never_read_as_zeros(editable, damage):
    copy = editable("openpi_pi05_droid")
    largest = max(copy.folder.glob("params/ocdbt*/d/*"), key=lambda file: file.stat().st_size)
    if damage == "cut":
        largest.write_bytes(largest.read_bytes()[: largest.stat().st_size // 2])
    elif damage == "deleted":
        largest.unlink()
    elif damage == "absent chunk":
        rewrite(copy, ocdbt=False)
        (copy.folder / "params/params.action_in_proj.bias.value/0").unlink()
    else:
        (copy.folder / "params/_METADATA").unlink()
    with pytest.raises(SetupError, match=r"missing, cut short|_METADATA"):
        weights_of(copy)


def listing(name):
    return json.loads((reference.DATA / "full_size" / f"{name}.json").read_bytes())


@pytest.mark.parametrize(
    ("name", "kind", "parameters"),
    [
        ("openpi_pi0", "pi0", 3_238_048_528),
        ("openpi_pi0_lora", "pi0", 3_238_048_528),
        ("openpi_pi05", "pi05", 3_353_433_872),
        ("openpi_pi0_fast", "pi0_fast", 2_923_335_408),
        ("openpi_pi0_pytorch", "pi0", 3_238_048_528),
        ("openpi_pi05_pytorch", "pi05", 3_353_433_872),
    ],
)
def test_every_full_size_tensor_is_accounted_for(tmp_path, name, kind, parameters):
    if name.endswith("pytorch"):
        listed = [StoredTensor(key, tuple(shape), ()) for key, shape in listing(name).items()]
        tensors = in_our_layout(listed, kind)
    else:
        create_arrays(tmp_path / "params", listing(name), list, ocdbt=False)
        tensors = jax_names.in_our_layout(orbax.Arrays(tmp_path / "params"), 1.0)
    sizes = infer_sizes(kind, tensors, 16)
    assert sum(math.prod(tensor.shape) for tensor in tensors.values()) == parameters
    used = {entry.name for parts in parts_by_parameter(sizes).values() for entry in parts}
    unused = tensors.keys() - used
    assert len(unused) == (0 if kind == "pi0_fast" else 7)
    assert all(name.startswith(("language.layers.17.", "language.norm")) for name in unused)
