"""LeRobot's run folders, its 0.7 settings, and statistics that are given apart."""

import json
import logging
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

from pi0_model.checkpoint.load import open_checkpoint
from pi0_model.checkpoint.sources import locate
from pi0_model.errors import SetupError
from pi0_model.sampling.flow import Sampler
from testkit import reference

RELATIVE = "lerobot_pi05_relative"


@pytest.fixture
def run(tmp_path):
    for folder in (
        "000100/pretrained_model",
        "000200/pretrained_model",
        "000200/pretrained_model_ema",
    ):
        shutil.copytree(reference.checkpoint("lerobot_pi0"), tmp_path / "checkpoints" / folder)
    (tmp_path / "checkpoints/last").symlink_to("000200")
    return tmp_path


def opened(source, **options):
    return open_checkpoint(source, tokenizer=reference.TOKENIZER, **options)


def test_averaged_weights_are_served_unless_the_live_ones_are_named(run):
    step = run / "checkpoints/000200"
    (step / "pretrained_model/recipe.json").write_text('{"control_hz": 30}')
    for source in (run, run / "checkpoints", run / "checkpoints/last", step):
        checkpoint = opened(source)
        assert (checkpoint.folder, checkpoint.recipe.control_hz) == (step / locate.AVERAGED, 30)
    assert opened(run / "checkpoints/last/pretrained_model").folder == step / locate.LIVE


@pytest.mark.parametrize("typed", ["", "checkpoints/last", "checkpoints/last/pretrained_model_ema"])
def test_last_is_followed_once_and_logged(run, caplog, typed):
    with caplog.at_level(logging.INFO):
        checkpoint = opened(run / typed)
    (run / "checkpoints/last").unlink()
    (run / "checkpoints/last").symlink_to("000100")
    checkpoint.load_model(torch.device("meta"), torch.float32)
    assert checkpoint.folder.parent.name == "000200" and "000200" in caplog.text


@pytest.mark.parametrize(
    "name", ["Recipe.json", "recipe.json.txt", "recipe (1).JSON", "recipe.yml"]
)
@pytest.mark.parametrize("place", ["", "checkpoints/000200/pretrained_model_ema"])
def test_a_misnamed_recipe_is_never_passed_over(run, name, place):
    file = run / place / name
    for each in (file, file.with_name("recipe_for_left_arm.json")):
        each.write_text('{"control_hz": 30}')
    with pytest.raises(SetupError, match="looks like a recipe") as refusal:
        opened(run)
    assert name in str(refusal.value)
    assert opened(run, recipe_file=file).recipe.control_hz == 30


@pytest.mark.parametrize("name", ["pi05_trained_rtc", "pi05_trained_but_guided"])
def test_the_saved_rtc_mode_gives_lerobots_actions(editable, name):
    copy, folder = editable(RELATIVE), reference.DATA / "lerobot_0.7.1"
    shutil.copytree(folder / name, copy.folder, dirs_exist_ok=True)
    checkpoint, expected = copy.open(), np.load(folder / f"{name}.npz")
    transforms, case = checkpoint.transforms(), reference.cases(RELATIVE)["all_cameras"]
    item = case.prepare(transforms, leftover=expected["leftover"], delay=4)
    model, _ = checkpoint.load_model(torch.device("cpu"), torch.float32)
    actions = transforms.finish(item, Sampler(model, checkpoint.recipe).sample(item))
    assert reference.relative_error(actions, expected["actions"]) < 1e-4


def test_pi0_fast_from_lerobot_07_is_read_as_before(editable):
    copy = editable("lerobot_pi0_fast")
    expected = copy.open().recipe
    shutil.copytree(reference.DATA / "lerobot_0.7.1/pi0_fast", copy.folder, dirs_exist_ok=True)
    assert copy.open().recipe == replace(expected, rope_frequencies="exact")  # saved in float32


@pytest.mark.parametrize("form", ["openpi's", "a dataset's"])
def test_statistics_for_a_checkpoint_that_has_none(editable, tmp_path, form):
    copy = editable("lerobot_pi05")
    expected, file = copy.open().recipe, tmp_path / "dataset/meta/stats.json"
    state, action = vars(expected.state_statistics), vars(expected.action_statistics)
    document = {"observation.state": state | {"count": [9]}, "action": action}
    if form == "openpi's":
        document, file = (
            {"norm_stats": {"state": state, "actions": action}},
            file.with_name("norm_stats.json"),
        )
    file.parent.mkdir(parents=True)
    file.write_text(json.dumps(document))
    with pytest.raises(SetupError, match="has those that it trained with"):
        copy.open(norm_stats=file)

    for name in ("normalizer_processor", "unnormalizer_processor"):  # as in a base model
        with copy.step(name) as step:
            del step["state_file"]
            step["config"]["features"] = {}
    with copy.json() as config:
        config["input_features"]["observation.state"]["shape"] = [32]
        config["output_features"]["action"]["shape"] = [32]
    with pytest.raises(SetupError, match="--norm-stats"):
        copy.open()
    assert copy.open(norm_stats=tmp_path / "dataset").recipe == expected
    copy.write_recipe(raw_units=True)  # left over from a start without the statistics
    with pytest.raises(SetupError, match="--norm-stats would not be used, since raw_units"):
        copy.open(norm_stats=file)
