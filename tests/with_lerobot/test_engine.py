"""How the engine is set up. The script runs in LeRobot's environment."""

import subprocess

SCRIPT = """
from unittest import mock
import numpy as np
from lerobot.robots.bi_so_follower import BiSOFollowerConfig
from lerobot.robots.so_follower import SO101FollowerConfig, SOFollowerConfig
from lerobot_policy_pi0serve import configuration_pi0serve as configuration
from lerobot_policy_pi0serve.engine import ControllerEngine
from pi0_client import InvalidObservation, settings

def make_engine(state_keys, action_names, joints, ranges=None, robot_config=None):
    described = mock.Mock(
        state_keys=state_keys, action_names=action_names, action_dim=2, cameras=(), control_hz=None,
        action_ranges=ranges,
    )
    with mock.patch.object(configuration, "describe_replicas", lambda *_: ("", described)):
        config = configuration.Pi0ServeConfig(name="left", record="here", record_megabytes=5)
    features = {"observation.state": {"names": joints}}
    robot = mock.Mock(**{"inner.config": robot_config})
    return ControllerEngine(config, robot, {}, features, joints, "task", 30)

def start(*case):
    with mock.patch.object(settings, "Controller") as made:
        try:
            make_engine(*case)
        except InvalidObservation as error:
            return str(error)
    return [made.call_args.kwargs[key] for key in ("name", "record", "record_megabytes")]

names, same, backwards = ("a", "b"), ["a.pos", "b.pos"], ["b.pos", "a.pos"]
assert "Set action_names" in start(names, (), backwards)
assert "Set state_names" in start((), names, backwards)
for case in ((names, (), same), ((), names, same), (names, names, backwards), ((), (), backwards)):
    assert start(*case) == ["left", "here", 5], case

# An SO-101 uses degrees by default, and its checkpoint may have been trained in -100..100.
normalised, arm = [(-100, -20), (35, 100)], SOFollowerConfig(port="")
two_arms = BiSOFollowerConfig(left_arm_config=arm, right_arm_config=arm)
for robot in (SO101FollowerConfig(port=""), two_arms):
    assert "use_degrees=false" in start(names, names, same, normalised, robot)
wider, by_chance = [(-104, -20), (100, 100)], [(-99, -20), (35, 100)]
for ranges, degrees in ((normalised, False), (wider, True), (by_chance, True)):
    robot = SO101FollowerConfig(port="", use_degrees=degrees)
    assert start(names, names, same, ranges, robot) == ["left", "here", 5]

# The robot's own checkpoint may be a canary, whose joints are in another order.
canary = mock.Mock(state_keys=("b", "a"), action_names=("b", "a"), action_dim=2, cameras=())
with mock.patch.object(settings, "Controller") as made:
    made().description, made().step.return_value = canary, np.array([20.0, 10.0])
    action = make_engine(names, names, same).get_action({"observation.state": np.array([1, 2])})
assert made().step.call_args.args[1].tolist() == [2, 1] and action.tolist() == [10, 20]
"""


def test_half_named_joints_are_never_reordered_and_options_reach_the_controller(lerobot_python):
    subprocess.run([lerobot_python, "-c", SCRIPT], check=True)
