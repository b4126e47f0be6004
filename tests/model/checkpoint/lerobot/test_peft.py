"""LeRobot's PEFT adapters. The reference adapter's actions are in test_parity.py."""

import os
import shutil

import pytest
import torch

from pi0_model.errors import SetupError
from testkit import reference

NAME, BASE = "lerobot_pi0_lora", str(reference.checkpoint("lerobot_pi0"))
ADAPTER, PREFIX = "adapter_model.safetensors", "base_model.model.model."
PALIGEMMA = f"{PREFIX}paligemma_with_expert.paligemma.model."


def weights_of(copy, base=BASE):
    model, _ = copy.open(base_checkpoint=base).load_model(torch.device("cpu"), torch.float32)
    return model.state_dict()


def test_a_base_from_another_machine_is_asked_for(editable):
    copy = editable(NAME)
    expected = reference.open_reference(NAME).load_model(torch.device("cpu"), torch.float32)[0]
    with copy.json("adapter_config.json") as config:
        config["base_model_name_or_path"] = "/data/runs/pi0_base"
    with pytest.raises(SetupError, match=r"/data/runs/pi0_base.*--base-checkpoint"):
        copy.open()
    torch.testing.assert_close(weights_of(copy), expected.state_dict(), rtol=0, atol=0)


def test_a_relative_base_that_fits_two_folders_is_asked_for(editable, tmp_path, monkeypatch):
    copy = editable(NAME)
    shutil.copytree(BASE, tmp_path / "lerobot_pi0/checkpoint")
    assert copy.open().recipe.policy == "pi0"
    monkeypatch.chdir(reference.DATA)
    with pytest.raises(SetupError, match="--base-checkpoint: it could be"):
        copy.open()


def test_a_base_whose_run_has_gone_on_training_is_asked_for(editable, tmp_path):
    copy, base = editable(NAME), shutil.copytree(BASE, tmp_path / "last/pretrained_model")
    with copy.json("adapter_config.json") as config:
        config["base_model_name_or_path"] = str(base)
    os.utime(copy.folder / ADAPTER, (4e9, 4e9))
    assert copy.open().recipe.policy == "pi0"
    os.utime(base / "model.safetensors", (4e9 + 1, 4e9 + 1))
    with pytest.raises(SetupError, match="--base-checkpoint: 'last' now leads to"):
        copy.open()
    assert copy.open(base_checkpoint=base).recipe.policy == "pi0"


@pytest.mark.parametrize(
    ("options", "scale"),
    [
        ({}, 6 / 4),
        ({"use_rslora": True}, 6 / 2),
        ({"alpha_pattern": {"action_out_proj": 1}}, 1 / 4),
    ],
)
def test_the_updates_scale(editable, options, scale):
    copy, base = editable(NAME), weights_of(editable(), None)
    with copy.json("adapter_config.json") as config, copy.tensors(ADAPTER) as tensors:
        config |= options
    a, b = (tensors[f"{PREFIX}action_out_proj.lora_{factor}.weight"] for factor in "AB")
    expected = base["action_out.weight"] + scale * b @ a
    torch.testing.assert_close(weights_of(copy)["action_out.weight"], expected)


def test_wholly_trained_modules_and_other_layer_kinds(editable):
    copy, base = editable(NAME), weights_of(editable(), None)
    torch.manual_seed(0)
    (vocabulary, width), vision = base["embedding"].shape, len(base["vision.patches.bias"])
    added = {
        f"{PALIGEMMA}multi_modal_projector.linear.weight": torch.randn(width, vision),
        f"{PREFIX}state_proj.base_layer.bias": torch.randn_like(base["state_in.bias"]),
        f"{PALIGEMMA}language_model.embed_tokens.lora_embedding_A": torch.randn(4, vocabulary),
        f"{PALIGEMMA}language_model.embed_tokens.lora_embedding_B": torch.randn(width, 4),
    }
    with copy.tensors(ADAPTER) as tensors:
        tensors |= added
    weights, (projector, bias, a, b) = weights_of(copy), added.values()
    assert weights["vision.projector.weight"].equal(projector)
    assert weights["state_in.bias"].equal(bias)
    torch.testing.assert_close(weights["embedding"], base["embedding"] + 1.5 * (b @ a).T)


@pytest.mark.parametrize(
    ("options", "edit", "cause"),
    [
        ({"use_dora": True}, dict, "use_dora"),
        ({"init_lora_weights": "pissa"}, dict, "init_lora_weights"),
        ({"peft_type": "IA3"}, dict, "IA3"),
        ({}, lambda t: t.pop(f"{PREFIX}state_proj.lora_B.weight"), "state_proj.lora_A"),
        ({}, lambda t: t.update({f"{PREFIX}memory.weight": torch.ones(2)}), "memory.weight"),
        (
            {},
            lambda t: t.update({f"{PREFIX}state_proj.lora_A.weight": torch.ones(4, 5)}),
            "fits no",
        ),
        ({}, lambda t: t.update({f"{PREFIX}state_proj.lora_A.weight": torch.ones(3, 32)}), "rank"),
        ({}, dict.clear, "no tensor"),
    ],
)
def test_an_adapter_is_never_applied_in_part(editable, options, edit, cause):
    copy = editable(NAME)
    with copy.json("adapter_config.json") as config, copy.tensors(ADAPTER) as tensors:
        config |= options
        edit(tensors)
    with pytest.raises(SetupError, match=cause):
        weights_of(copy)


def test_a_base_of_another_kind_is_refused(editable):
    with pytest.raises(SetupError, match="fits no tensor of its base"):
        weights_of(editable(NAME), str(reference.checkpoint("lerobot_pi05")))


@pytest.mark.parametrize("use_peft", [False, True])
def test_config_json_tells_which_of_two_pushed_runs_is_the_newer(editable, use_peft):
    both = editable(NAME)
    expected = weights_of(both) if use_peft else weights_of(editable(), None)
    shutil.copy(f"{BASE}/model.safetensors", both.folder)
    with both.json() as config, both.json("adapter_config.json") as adapter:
        config["use_peft"], adapter["base_model_name_or_path"] = use_peft, BASE
    torch.testing.assert_close(weights_of(both, None), expected, rtol=0, atol=0)
