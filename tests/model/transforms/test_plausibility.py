"""Observations and actions that are well formed, but cannot be right."""

import json
from dataclasses import replace

import numpy as np
import pytest

from pi0_client import InferenceFailed, InvalidObservation, PolicyClient
from pi0_model.checkpoint.load import open_checkpoint
from pi0_model.errors import InferenceError, StateError
from pi0_model.recipe import Camera, Recipe, Statistics
from pi0_model.transforms import aloha
from pi0_model.transforms.plausibility import Plausibility
from pi0_model.transforms.ranges import TrainingRange
from testkit import reference
from tests.conftest import REAL_FILES, HeldEngine, needs_real_files

FRAMES = dict.fromkeys(("top", "wrist"), np.zeros((32, 32, 3), np.uint8))
STATE, PROMPT = np.array([0.5, 0.1, 1]), "get red"


def real_robot(name, **changes):
    file = REAL_FILES / f"openpi-norm-{name}" / "norm_stats.json"
    found = json.loads(file.read_bytes())["norm_stats"]["state"]
    statistics = Statistics(**{key: values and tuple(values) for key, values in found.items()})
    size = len(statistics.mean)
    recipe = Recipe(
        policy="pi0", cameras=(Camera("top"),), max_prompt_tokens=8, state_dim=size,
        state_normalization="mean_std", state_statistics=statistics, action_dim=size,
        action_normalization="mean_std", action_statistics=statistics, **changes,
    )  # fmt: skip
    checks = Plausibility(recipe)
    return lambda state: checks.check_state(*[np.array(state)] * 2), statistics


RADIANS = (
    "behavior",
    "humanoid-mixed-width",
    "libero-unpadded",
    "null-quantiles",
    "robotwin-padded",
    "ur5",
)


@needs_real_files
@pytest.mark.parametrize("name", [*RADIANS, "degrees"])
def test_real_robots_own_states_are_served_and_other_units_are_not(name):
    check, statistics = real_robot(name)
    mean, deviation = np.array(statistics.mean), np.array(statistics.std)
    usual = mean + deviation * np.random.default_rng(0).uniform(-3, 3, (200, len(mean)))
    for state in (*usual, *filter(None, (statistics.q01, statistics.q99))):
        assert check(state) == []
    pose = mean + deviation / 2
    others = [np.radians(pose)] if name == "degrees" else [np.degrees(pose)]
    for wrong in (*others, 2048 + pose * 4096 / 360):
        with pytest.raises(StateError, match=r"joint \d+ is .*, but was .* to .*allow_far_state"):
            check(wrong)
        assert real_robot(name, allow_far_state=True)[0](wrong)


@needs_real_files
@pytest.mark.parametrize(("name", "joint"), [("ur5", 4), ("behavior", 6)])
@pytest.mark.parametrize("offset", [0.05, np.pi])
def test_a_joint_that_barely_moved_in_training_is_reported_but_served(name, joint, offset):
    check, statistics = real_robot(name)
    state = np.array(statistics.mean)
    state[joint] += offset
    assert check(state) == [joint]


@pytest.mark.parametrize("deviation", [0.001, 0.02, 0.04, 0.1])
def test_a_joint_that_moved_little_may_go_as_far_as_the_others(deviation):
    trained = TrainingRange.of(Statistics(mean=(0, 0, 0), std=(0.3, deviation, 0.3)))
    assert not trained.is_impossible(np.array([2, 2, 2])).any()
    assert trained.is_impossible(np.array([0, 57, 0])).tolist() == [False, True, False]


@pytest.fixture(scope="module")
def demo(make_policy):
    return make_policy(checkpoint="demo", tokenizer=None, config=None)


def test_a_robot_is_told_which_joints_are_wrong_and_what_they_were(serve, demo):
    with serve(demo) as server, PolicyClient(server.address) as client:
        with pytest.raises(InvalidObservation, match=r"'x' is 28.65, but was -0.0115 to 1.02"):
            client.infer(FRAMES, np.degrees(STATE), PROMPT)
        for blank in ("", " \n"):
            with pytest.raises(InvalidObservation, match=r"prompt is empty.*default_prompt"):
                client.infer(FRAMES, STATE, blank)


def test_a_blank_prompt_takes_the_recipes_default(serve, make_policy):
    policy = make_policy(
        checkpoint="demo", tokenizer=None, config=None, recipe={"default_prompt": PROMPT}
    )
    with serve(policy) as server, PolicyClient(server.address) as client:
        given, blank = (client.infer(FRAMES, STATE, p, seed=0).actions for p in (PROMPT, " "))
    np.testing.assert_array_equal(blank, given)


def test_a_frame_for_a_camera_that_it_trained_without_is_refused(serve, make_policy):
    case = reference.cases("lerobot_pi05")["all_cameras"]
    images = case.images | {"empty_camera_0": np.zeros((224, 224, 3), np.uint8)}
    with serve(make_policy("lerobot_pi05")) as server, PolicyClient(server.address) as client:
        with pytest.raises(InvalidObservation, match=r"trained without.*empty_camera_0"):
            client.infer(images, case.state, case.prompt)


def test_a_wild_chunk_is_an_error(serve, demo):
    class Diverging(HeldEngine):
        def run(self, items):
            result = super().run(items)
            result.actions[0, 7, 1] = 40
            return result

    with serve(replace(demo, engine=Diverging(demo.engine))) as server:
        with PolicyClient(server.address) as client:
            with pytest.raises(InferenceFailed, match=r"wildly outside.*'y' is 12.1"):
                client.infer(FRAMES, STATE, PROMPT)


def test_a_barely_moving_action_may_be_many_deviations_out():
    narrow = Statistics(mean=(0, 0, 0), std=(0.1, 1e-4, 0.1))
    checks = Plausibility(replace(open_checkpoint("demo").recipe, action_statistics=narrow))
    checks.check_actions(np.array([[0, 50, 0]]), np.array([[0, 5e-3, 0]]))
    with pytest.raises(InferenceError):
        checks.check_actions(np.array([[50, 0, 0]]), np.array([[5, 0, 0]]))


def test_ranges_are_in_the_robots_own_units():
    demo = Plausibility(open_checkpoint("demo").recipe)
    np.testing.assert_allclose(demo.action_ranges()[:, 0], [-0.0115, 1.0199])  # a relative one
    np.testing.assert_allclose(demo.action_ranges()[:, 2], [-1.0409, 1.7401])
    conversion, state = aloha.CONVERSIONS["aloha"], np.linspace(0.1, 0.9, 14)
    np.testing.assert_allclose(conversion.state_to_robot(conversion.state_to_model(state)), state)
