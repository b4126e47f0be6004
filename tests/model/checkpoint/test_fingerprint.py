"""The fingerprint changes with whatever decides the actions, and with nothing else."""

import json
import shutil
from dataclasses import replace

import pytest
import torch

from pi0_model.checkpoint.fingerprint import fingerprint, hash_values
from pi0_model.checkpoint.load import open_checkpoint
from pi0_model.checkpoint.saved import save_checkpoint
from pi0_model.recipe import Camera, Recipe, StatePart, roles
from pi0_model.transforms.tokenizer import load_tokenizer
from testkit import reference

CPU, META = torch.device("cpu"), torch.device("meta")
HF_TOKENIZER = reference.DATA / "tokenizer" / "hf"


def fingerprint_of(checkpoint):
    return checkpoint.load_model(META, torch.float32)[1]


def with_recipe(checkpoint, **changes):
    recipe, tokenizers = replace(checkpoint.recipe, **changes), checkpoint.action_tokenizer
    return fingerprint(b"", checkpoint.sizes, recipe, checkpoint.tokenizer, tokenizers)


def test_a_release_does_not_change_it_unawares():
    """If this changes, robots cannot fail over during an upgrade, and the changelog must say so."""
    assert fingerprint_of(open_checkpoint("demo")) == "bf27c209a434affc"


@pytest.mark.parametrize("name", ["lerobot_pi05", "openpi_pi0_libero_lora"])
def test_device_dtype_and_paths_leave_it(editable, name):
    here, elsewhere = editable(name).open(), editable(name).open()
    assert here.load_model(CPU, torch.bfloat16)[1] == fingerprint_of(elsewhere)


def test_a_saved_copy_keeps_it(editable, tmp_path):
    original = editable("lerobot_pi05").open()  # stored in bfloat16, and saved in float32
    model, expected = original.load_model(CPU, torch.float32)
    save_checkpoint(tmp_path / "saved", model, original.recipe, original.tokenizer)
    assert fingerprint_of(open_checkpoint(tmp_path / "saved")) == expected


@pytest.mark.parametrize(("dtype", "bits"), [("float32", torch.int32), ("bfloat16", torch.int16)])
def test_the_last_bit_of_any_value_counts(dtype, bits):
    values = torch.randn(10, 20).bfloat16().to(getattr(torch, dtype))
    hashes = {hash_values(values)}
    for i in range(values.numel()):
        changed = values.clone()
        changed.view(bits).view(-1)[i] ^= 1
        hashes.add(hash_values(changed))
    assert len(hashes) == values.numel() + 1


def test_one_weight_or_an_adapters_scale_changes_it(editable):
    base, adapter = editable(), editable("lerobot_pi0_lora")
    found = [fingerprint_of(adapter.open(base_checkpoint=base.folder))]
    for copy, file, part in (
        (base, "model.safetensors", "embed_tokens"),
        (base, "model.safetensors", "gemma_expert.model.layers.0.self_attn.q_proj"),
        (adapter, "adapter_model.safetensors", "lora_A"),
        (adapter, "adapter_model.safetensors", "lora_B"),
    ):
        with copy.tensors(file) as tensors:
            next(t for name, t in tensors.items() if part in name)[-1, -2] += 0.01
        found.append(fingerprint_of(adapter.open(base_checkpoint=base.folder)))
    with adapter.json("adapter_config.json") as config:
        config["lora_alpha"] += 1
    found.append(fingerprint_of(adapter.open(base_checkpoint=base.folder)))
    assert len(set(found)) == len(found)


def test_the_tokenizers_words_count_but_not_its_files_layout(editable, tmp_path):
    checkpoint, folder = editable().open(), shutil.copytree(HF_TOKENIZER, tmp_path / "hf")
    file, found = folder / "tokenizer.json", []
    document = json.loads(file.read_bytes())
    words = document["model"]["vocab"]
    first, second = list(words)[-2:]
    for text in (file.read_text("utf-8"), json.dumps(document, indent=1, sort_keys=True), None):
        if text is None:
            words[first], words[second] = words[second], words[first]
        file.write_text(text or json.dumps(document), "utf-8")
        found.append(with_recipe(replace(checkpoint, tokenizer=load_tokenizer(file))))
    assert found[0] == found[1] != found[2]

    model = reference.TOKENIZER.read_bytes()
    (tmp_path / "other.model").write_bytes(model.replace(b"Action", b"Actiom"))
    other = load_tokenizer(tmp_path / "other.model")
    assert with_recipe(replace(checkpoint, tokenizer=other)) != with_recipe(checkpoint)


def test_recipe_values_count_if_they_decide_the_actions(editable):
    checkpoint = editable("lerobot_pi05").open()
    cameras, statistics = checkpoint.recipe.cameras, checkpoint.recipe.state_statistics
    same = {
        "control_hz": 30.0,
        "state_names": tuple("abcdefgh"),
        "action_names": tuple("abcdefg"),
        "n_action_steps": 3,
        "openpi_metadata": {"site": "lab"},
        "allow_far_state": True,
        "truncate_prompt": True,
        "max_normalized_action": 3.0,
        "max_decoding_steps": 9,  # π0-FAST's
        "cameras": (replace(cameras[0], use="required"), *cameras[1:], Camera("x", use="ignored")),
        "state_statistics": replace(statistics, q10=(0.0,) * 8),
    }
    assert with_recipe(checkpoint, **same) == with_recipe(checkpoint)
    different = {
        "cameras": cameras[::-1],
        "image_border": -3.0,
        "image_resize": "pillow_bilinear",
        "state_indices": (1, 0, 2, 3, 4, 5, 6, 7),
        "state_parts": (StatePart("gripper", 1), StatePart("joints", 7)),
        "state_statistics": replace(statistics, q99=(9.0,) * 8),
        "pin_constant_state": False,
        "action_normalization": "mean_std",
        "relative_actions": (True,) * 7,
        "default_prompt": "go",
        "prompt_state_width": 32,
        "num_steps": 5,
        "rtc_schedule": "exp",
    }
    found = {with_recipe(checkpoint, **{name: value}) for name, value in different.items()}
    assert len(found | {with_recipe(checkpoint)}) == len(different) + 1


def test_a_field_without_a_role_stops_the_import(monkeypatch):
    monkeypatch.setitem(Recipe.__annotations__, "gain", float)
    with pytest.raises(TypeError, match=r"annotate Recipe\.gain"):
        roles._declared_roles()
