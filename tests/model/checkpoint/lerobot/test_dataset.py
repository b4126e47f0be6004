"""The frame rate and the joints' names come from the training dataset, if it is here."""

import json

import pytest

STATE, ACTION, POSE = (
    [f"{part}{i}" for i in range(14)] for part in ("sensed", "commanded", "pose")
)


@pytest.fixture
def trained_on(editable, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_LEROBOT_HOME", str(tmp_path))

    def make(place, root=None, action=ACTION, fps=30):
        checkpoint = editable()
        with checkpoint.json() as config:
            config["action_feature_names"] = ACTION
        dataset = {"repo_id": "lab/toy", "root": root and str(tmp_path / root)}
        (checkpoint.folder / "train_config.json").write_text(json.dumps({"dataset": dataset}))
        features = {
            "observation.state": {"shape": [14], "names": {"motors": STATE}},
            "action": {"shape": [len(action)], "names": action},
        }
        features["observation.pose"] = {"shape": [14], "names": POSE}
        (meta := tmp_path / place / "meta").mkdir(parents=True)
        (meta / "info.json").write_text(json.dumps({"fps": fps, "features": features}))
        return checkpoint

    return make


@pytest.mark.parametrize(
    ("place", "root"),
    [("mine", "mine"), ("lab/toy", None), ("hub/datasets--lab--toy/snapshots/abc", "gone")],
)
def test_it_is_found_where_lerobot_keeps_it_and_a_recipe_outranks_it(trained_on, place, root):
    checkpoint = trained_on(place, root)
    recipe = checkpoint.open().recipe
    assert (recipe.control_hz, recipe.state_names) == (30, tuple(STATE))
    checkpoint.write_recipe(control_hz=15)
    assert checkpoint.open().recipe.control_hz == 15


def test_the_names_are_those_of_the_feature_that_was_renamed_to_the_state(trained_on):
    checkpoint = trained_on("lab/toy")
    with checkpoint.step("rename_observations_processor") as step:
        step["config"]["rename_map"] = {
            "observation.pose": "observation.state",
            "observation.state": "observation.state.original",
        }
    assert checkpoint.open().recipe.state_names == tuple(POSE)


@pytest.mark.parametrize("change", [{"action": ACTION[::-1]}, {"action": ["a"]}, {"fps": "high"}])
def test_another_or_a_broken_dataset_is_ignored_with_a_warning(trained_on, change, caplog):
    recipe = trained_on("lab/toy", **change).open().recipe
    assert (recipe.control_hz, recipe.state_names) == (None, ())
    assert "ignoring the training dataset's metadata" in caplog.text
