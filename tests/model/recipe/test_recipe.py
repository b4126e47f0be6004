"""What a LeRobot checkpoint's side files mean, and what a recipe file changes."""

import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pi0_model.checkpoint.lerobot.reader import read_recipe
from pi0_model.checkpoint.load import open_checkpoint
from pi0_model.errors import SetupError
from pi0_model.recipe.draft import Draft, recipe_json
from pi0_model.transforms import Transforms
from testkit import reference
from tests.conftest import REAL_FILES, EditableCheckpoint, needs_real_files

SINCE_051 = ("use_relative_actions", "relative_exclude_joints", "action_feature_names")


def transforms_of(checkpoint):
    return Transforms(checkpoint.recipe, checkpoint.sizes, checkpoint.tokenizer)


def test_config_values_are_read_not_assumed(editable):
    copy = editable()
    with copy.json() as config:
        config.update(min_period=0.01, max_period=2, num_inference_steps=7, chunk_size=20)
        config["tokenizer_max_length"] = 9  # the processor's value is the one in use
    checkpoint = copy.open()
    recipe = checkpoint.recipe
    assert (recipe.min_period, recipe.max_period, recipe.num_steps) == (0.01, 2.0, 7)
    assert (recipe.action_horizon, recipe.max_prompt_tokens) == (20, 48)
    assert checkpoint.origins["min_period"] == "read from config.json"
    assert checkpoint.origins["vision_heads"] == "assumed"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"use_visual_memory": True}, "use_visual_memory"),
        ({"use_proprioceptive_memory": True}, "use_proprioceptive_memory"),
        ({"some_future_switch": True}, "some_future_switch"),
        ({"action_scale": 0.5, "frame": "tool"}, "'action_scale', 'frame'"),
        ({"discrete_state_input": False}, "discrete_state_input"),
        ({"type": "act"}, "type 'act'"),
        ({"image_resolution": [448, 448]}, "448.*256 positions"),
        ({"image_resolution": [224, 112]}, "square"),
        ({"chunk_size": "50"}, "config.json: action_horizon must be a whole number"),
        ({"use_relative_actions": True}, "disagree on relative actions"),
        ({"resize_imgs_with_padding": [224, 224]}, "0.3.3 or older.*migrate_policy_normalization"),
    ],
)
def test_a_config_that_we_cannot_honour_is_refused_by_name(editable, change, cause):
    copy = editable()
    with copy.json() as config:
        config.update(change)
    with pytest.raises(SetupError, match=cause):
        copy.open()


def test_a_recipe_can_vouch_for_a_forks_settings(editable):
    copy = editable()
    expected = copy.open().recipe
    with copy.json() as config:
        config.update(aux_loss_weight=0.1, use_depth=False, teacher=None)
    with pytest.raises(SetupError) as refusal:
        copy.open()
    line = str(refusal.value).rpartition("--recipe: ")[2]
    assert line == '"ignored_settings": ["aux_loss_weight"]'
    (copy.folder / "recipe.json").write_text(f"{{{line}}}")
    assert copy.open().recipe == expected


@pytest.mark.parametrize("statistics_under", ["image", "front"])
def test_a_renamed_camera_that_the_dataset_lacked_is_empty(editable, statistics_under):
    copy = editable("lerobot_pi05")  # its map renames front to image, and wrist to image2
    with copy.tensors("*_normalizer_processor.safetensors") as tensors:
        for key in [key for key in tensors if key.startswith("observation.images.")]:
            values = tensors.pop(key)
            if ".image2." not in key:
                tensors[key.replace(".image.", f".{statistics_under}.")] = values
    assert [camera.use for camera in copy.open().recipe.cameras] == ["optional", "empty", "empty"]


def test_a_fine_tune_that_kept_its_bases_features(editable):
    copy = editable("lerobot_pi05")
    with copy.json() as config:
        config["input_features"]["observation.state"]["shape"] = [32]
        config["input_features"]["observation.images.right_wrist_0_rgb"] = {"type": "VISUAL"}
    recipe = copy.open().recipe
    assert recipe.state_dim == 8
    assert [camera.use for camera in recipe.cameras] == ["optional", "optional", "empty", "empty"]


def test_the_older_name_of_the_relative_step_is_read(editable):
    copy = editable("lerobot_pi05_relative")
    with copy.step("relative_actions_processor") as step:
        step["registry_name"] = "delta_actions_processor"
    assert copy.open().recipe.relative_actions == (True,) * 5 + (False,)
    with copy.step("delta_actions_processor") as step:
        step["config"]["action_names"] = None
    assert copy.open().recipe.relative_actions == (True,) * 6


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("to_batch_processor", {"registry_name": "image_crop_processor"}, "image_crop_processor"),
        ("to_batch_processor", {"registry_name": None, "class": "lab.Step"}, "lab.Step"),
        ("to_batch_processor", {"config": {"flip": True}}, "'flip'"),
        ("tokenizer_processor", {"config": {"task_key": "subtask"}}, "'task_key' to 'subtask'"),
        ("tokenizer_processor", {"config": {"padding_side": "left"}}, "'padding_side' to 'left'"),
        ("pi0_new_line_processor", {"config": {"add_newline": False}}, "'add_newline'"),
        ("pi0_new_line_processor", {"registry_name": "to_batch_processor"}, "lacks.*new_line"),
        ("normalizer_processor", {"state_file": "gone.safetensors"}, "gone.safetensors"),
        ("normalizer_processor", {"config": {"norm_map": {"VISUAL": "MEAN_STD"}}}, "VISUAL"),
        ("normalizer_processor", {"config": {"norm_map": {"STATE": "LOG"}}}, "'log'"),
        ("absolute_actions_processor", {"config": {"enabled": True}}, "disagree"),
    ],
)
def test_a_step_that_we_cannot_honour_is_refused_by_name(editable, name, change, cause):
    copy = editable()
    with copy.step(name) as step:
        step.update(change)
    with pytest.raises(SetupError, match=cause):
        copy.open()


@pytest.mark.parametrize(
    ("mode", "normalized", "robot"),
    [
        ("IDENTITY", 3.0, 0.5),
        ("MEAN_STD", 0.5, 3.0),
        ("MIN_MAX", 0.3, 5.0),
        ("QUANTILES", 0.25, 5.0),
        ("QUANTILE10", 0.5, 3.0),
    ],
)
def test_every_normalization_mode(editable, case, mode, normalized, robot):
    copy = editable()
    statistics = {
        "mean": 1,
        "std": 4,
        "min": -10,
        "max": 10,
        "q01": -7,
        "q99": 9,
        "q10": -3,
        "q90": 5,
    }
    for name, key in (("normalizer", "observation.state"), ("unnormalizer", "action")):
        with copy.step(f"{name}_processor") as step:
            step["config"]["norm_map"].update(STATE=mode, ACTION=mode)
        with copy.tensors(step["state_file"]) as tensors:
            for statistic, value in statistics.items():
                tensors[f"{key}.{statistic}"].fill_(value)
    transforms = transforms_of(copy.open())
    item = transforms.prepare([], np.full(14, 3, np.float32), "")
    assert item.state.tolist() == pytest.approx([normalized] * 14 + [0] * 18)
    assert transforms.finish(item, np.full((50, 32), 0.5, np.float32)) == pytest.approx(robot)


@pytest.mark.parametrize("name", ["normalizer_processor", "unnormalizer_processor"])
def test_a_mode_without_statistics_is_refused_unless_raw_units_are_asked_for(editable, case, name):
    copy = editable()
    with copy.step(name) as step:
        del step["state_file"]
    with pytest.raises(SetupError, match=r"no statistics.*raw_units"):
        copy.open()
    copy.write_recipe(raw_units=True)
    transforms = transforms_of(copy.open())
    item = case.prepare(transforms)
    np.testing.assert_array_equal(item.state[:14], case.state)
    np.testing.assert_array_equal(transforms.finish(item, case.noise), case.noise[:, :14])


@pytest.mark.parametrize(("name", "constant"), [("lerobot_pi0", 5), ("lerobot_pi05", 4)])
def test_noise_on_a_constant_dimension_changes_nothing(editable, name, constant):
    transforms, case = transforms_of(editable(name).open()), reference.cases(name)["all_cameras"]
    exact = case.prepare(transforms)
    case.state[constant] += 0.01
    noisy = case.prepare(transforms)
    np.testing.assert_array_equal(noisy.state, exact.state)
    np.testing.assert_array_equal(noisy.tokens, exact.tokens)


def assert_fed_like(checkpoint, *, lerobot_04):
    item = reference.cases("lerobot_pi05")["resize"].prepare(transforms_of(checkpoint))
    bins = "75 89 135 103 0 43 169 78" + " 128" * 24 * lerobot_04
    text = f"Task: fold towel, State: {bins};\nAction: "
    assert item.tokens.tolist() == checkpoint.tokenizer.encode(text)
    canvas = np.empty((224, 224, 3), np.float32)
    item.images[0].paint(canvas)
    assert set((canvas[:28] / 127.5 - 1).ravel()) == {-3 if lerobot_04 else -1}


def test_a_checkpoint_is_served_as_its_version_trained_it(editable):
    copy = editable("lerobot_pi05")
    assert_fed_like(copy.open(), lerobot_04=False)
    with copy.json() as config:
        for key in SINCE_051:
            del config[key]
    with pytest.raises(SetupError, match=r"both LeRobot 0\.4 and 0\.5\.0.*lerobot_version"):
        copy.open()
    for version, lerobot_04 in (("0.4", True), ("0.4.4", True), ("0.5.0", False)):
        copy.write_recipe(lerobot_version=version)
        assert_fed_like(copy.open(), lerobot_04=lerobot_04)
    copy.write_recipe()
    with copy.json() as config:
        del config["rtc_config"]
    with pytest.raises(SetupError, match="lerobot_version"):  # the processor files are newer
        copy.open()
    drop_newer_steps(copy)
    assert_fed_like(copy.open(), lerobot_04=True)


def drop_newer_steps(copy):
    for file in ("policy_preprocessor.json", "policy_postprocessor.json"):
        with copy.json(file) as processor:
            kept = (s for s in processor["steps"] if "_actions_" not in s["registry_name"])
            processor["steps"] = list(kept)


def test_a_shortened_config_is_dated_by_the_other_files_or_asked_about(editable):
    copy = editable("lerobot_pi05")
    whole = copy.open().recipe
    with copy.json() as config:
        trained = dict(config)
        for key in config.keys() - {"type", "input_features", "output_features"}:
            del config[key]
    assert_fed_like(copy.open(), lerobot_04=False)
    assert copy.open().recipe.rope_frequencies == "bfloat16", "as its weights show"
    drop_newer_steps(copy)
    with pytest.raises(SetupError, match="lerobot_version"):
        copy.open()
    (copy.folder / "train_config.json").write_text(json.dumps({"policy": trained}))
    assert copy.open().recipe == whole

    trained["use_visual_memory"] = True
    (copy.folder / "train_config.json").write_text(json.dumps({"policy": trained}))
    with pytest.raises(SetupError, match=r"use_visual_memory.*does not implement that$"):
        copy.open()


def test_flags_outrank_a_recipe_file_which_outranks_the_one_beside_the_weights(editable, tmp_path):
    copy, file = editable(), tmp_path / "mine.json"
    copy.write_recipe(action_horizon=20, truncate_prompt=True, num_steps=2)
    file.write_text('{"action_horizon": 25, "num_steps": 3}')
    checkpoint = copy.open(recipe_file=file, num_steps=4)
    recipe = checkpoint.recipe
    assert (recipe.truncate_prompt, recipe.action_horizon, recipe.num_steps) == (True, 25, 4)
    assert checkpoint.origins["action_horizon"] == f"set by {file}"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_recipe_saved_on_windows(editable, encoding):
    copy = editable()
    (copy.folder / "recipe.json").write_text('{\r\n"action_horizon": 20.0\r\n}\r\n', encoding)
    assert copy.open().recipe.action_horizon == 20


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"action_horizn": 20}', "did you mean 'action_horizon'"),
        ('{"action_horizon": 0}', "action_horizon must be positive"),
        ('{"action_horizon": true}', "action_horizon must be a whole number"),
        ('{"truncate_prompt": "false"}', "truncate_prompt must be true or false"),
        ('{"min_period": NaN}', "min_period must be a finite number"),
        ('{"num_steps": 2, "num_steps": 3}', "'num_steps' is given twice"),
        ('{"num_steps": 2,}', "not valid JSON.*line 1"),
        ('{"cameras": [{"use": "required"}]}', r"cameras\[0\] has no 'key'"),
        ('{"state_statistics": {"mean": [0], "std": [1]}}', "mean has 1 values.*14"),
        ('{"policy": "pi05"}', "not a whole pi05"),
        ('{"format_version": 2}', "upgrade pi0-serve"),
        ('{"format_version": "1"}', "format_version must be a whole number"),
        ("// my robot\n{}", "not valid JSON.*at '// my robot"),
        ("[]", "must be an object"),
    ],
)
def test_a_bad_recipe_names_its_cause(editable, text, cause):
    copy = editable()
    (copy.folder / "recipe.json").write_text(text)
    with pytest.raises(SetupError, match=cause):
        copy.open()


@pytest.mark.parametrize("name", reference.NAMES)
def test_a_recipe_survives_being_written_out(editable, name):
    copy = editable(name)
    recipe = copy.open().recipe
    (copy.folder / "recipe.json").write_text(recipe_json(recipe))
    reopened = copy.open()
    assert reopened.recipe == recipe
    assert all(origin.startswith("set by") for origin in reopened.origins.values())


def test_a_stored_format_1_recipe_opens_whole(editable):
    stored = reference.DATA / "recipe_format_1.json"
    recipe = editable("lerobot_pi05_relative").open(recipe_file=stored).recipe
    assert json.loads(stored.read_text()).items() <= json.loads(recipe_json(recipe)).items()


def places_in(document):
    keys = document.keys() if isinstance(document, dict) else range(len(document))
    for key in keys:
        yield document, key
        if isinstance(document[key], dict | list):
            yield from places_in(document[key])


@given(
    st.sampled_from(["config.json", "policy_preprocessor.json", "policy_postprocessor.json"]),
    st.sampled_from([None, True, -1, 1.5, 10**30, "", "x", [], [None], {}, {"x": []}]),
    st.data(),
)
def test_no_value_in_a_side_file_causes_a_crash(tmp_path_factory, file, value, data):
    copy = EditableCheckpoint("lerobot_pi05_relative", tmp_path_factory.mktemp("side") / "copy")
    with copy.json(file) as document:
        places = list(places_in(document))
        container, key = places[data.draw(st.integers(0, len(places) - 1))]
        container[key] = value
    try:
        assert copy.open().recipe.policy == "pi05"
    except SetupError as error:
        assert "\n" not in str(error)
    shutil.rmtree(copy.folder)


@needs_real_files
@pytest.mark.parametrize(
    ("folder", "cause"),
    [
        ("lerobot-pi0-2025-legacy", r"0\.3\.3 or older \(2025\).*Migrate"),
        ("lerobot-pi0fast-2025-legacy", r"0\.3\.3 or older \(2025\).*Migrate"),
        ("lerobot-pi05-base-nostats", "quantiles.*no statistics.*raw_units"),
        ("lerobot-pi05-so101-late2026", "policy_preprocessor.json is missing"),
        ("openpi-converted-pi05", "model.safetensors is missing"),
    ],
)
def test_real_files_are_refused_with_their_cause(folder, cause):
    with pytest.raises(SetupError, match=cause):
        open_checkpoint(str(REAL_FILES / folder))


@needs_real_files
def test_the_real_base_model_is_read_in_raw_units():
    draft = Draft()
    draft.override("raw_units", True, "the test")
    read_recipe(REAL_FILES / "lerobot-pi05-base-nostats", draft)
    recipe = draft.finish()
    assert (recipe.state_dim, recipe.action_dim, len(recipe.cameras)) == (32, 32, 3)
    assert (recipe.image_border, recipe.rope_frequencies) == (-3, "exact")


@needs_real_files
def test_the_newest_real_config_is_read(editable, caplog):
    copy = editable("lerobot_pi05_relative")
    with copy.step("relative_actions_processor") as a, copy.step("absolute_actions_processor") as b:
        a["config"]["enabled"] = b["config"]["enabled"] = False
    shutil.copyfile(
        REAL_FILES / "lerobot-pi05-so101-late2026/config.json", copy.folder / "config.json"
    )
    recipe = copy.open().recipe
    assert [camera.key.split(".")[-1] for camera in recipe.cameras] == ["front", "wrist"]
    assert (recipe.action_names[-1], recipe.rope_frequencies) == ("gripper.pos", "bfloat16")
    assert not caplog.records
