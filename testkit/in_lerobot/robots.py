"""LeRobot robots with no hardware. What they and the simulators are told goes to `SEEN`."""

import contextlib
from collections import defaultdict
from dataclasses import dataclass
from unittest import mock

import numpy as np
from lerobot.robots import Robot, RobotConfig
from lerobot.rollout.strategies import core, episodic
from lerobot.scripts import lerobot_eval

from pi0_demo.cameras import SIDE, photograph
from pi0_demo.world import Outcome, World

SEEN = defaultdict(list)


@contextlib.contextmanager
def watched():
    """Stands in for the operator, who ends each episode and sets up the next."""
    evaluate = lerobot_eval.rollout

    def evaluate_and_keep_actions(*arguments, **options):
        result = evaluate(*arguments, **options)
        SEEN["actions"].append(result["action"].tolist())
        return result

    with (
        mock.patch.object(core, "start_episode", lambda robot: robot.start_episode()),
        mock.patch.object(episodic, "episode_ended", lambda robot: robot.episode_ended()),
        mock.patch.object(lerobot_eval, "rollout", evaluate_and_keep_actions),
    ):
        yield


class NoHardware(Robot):
    is_connected, is_calibrated = False, True

    def __init__(self, config):
        super().__init__(config)
        self.config = config

    @property
    def observation_features(self):
        return self.action_features | dict.fromkeys(self.camera_names, (SIDE, SIDE, 3))

    def connect(self, calibrate=True):
        self.is_connected = True
        SEEN["connected"].append(True)

    def disconnect(self):
        self.is_connected = False

    def calibrate(self):
        """There is nothing to calibrate or configure."""

    configure = calibrate

    def start_episode(self):
        """There is no scene to set up."""

    def episode_ended(self):
        return False


@RobotConfig.register_subclass("backwards_demo")
@dataclass
class BackwardsDemoConfig(RobotConfig):
    waits: bool = False  # the world stands still on a tick with no action


class BackwardsDemo(NoHardware):
    """The demo's task, with the joints in reverse order. Its clock is the loop's ticks."""

    config_class, name = BackwardsDemoConfig, "backwards_demo"
    action_features = dict.fromkeys(("opening.pos", "y.pos", "x.pos"), float)
    camera_names = ("wrist", "unused", "top")

    def __init__(self, config):
        super().__init__(config)
        self.start_episode()

    def start_episode(self):
        self._world, self._target = World.start([len(SEEN["outcomes"])]), None
        self._world.wanted[:] = 0

    def episode_ended(self):
        if self._target is not None or not self.config.waits:
            self._world.step(self._world.state if self._target is None else self._target)
        self._target = None
        if has_ended := not self._world.running[0]:
            SEEN["outcomes"].append(Outcome(self._world.outcome[0]).name)
        return has_ended

    def get_observation(self):
        frames = {camera: frames[0] for camera, frames in photograph(self._world).items()}
        joints = dict(zip(self.action_features, self._world.state[0, ::-1].tolist(), strict=True))
        return joints | frames | {"unused": frames["top"]}

    def send_action(self, action):
        self._target = np.array([[action["x.pos"], action["y.pos"], action["opening.pos"]]])
        return action


@RobotConfig.register_subclass("rover")
@dataclass
class RoverConfig(RobotConfig):
    pass


class Rover(NoHardware):
    """Arms on a base, with no hold() of its own, like LeKiwi. It quits once it has been stopped."""

    config_class, name = RoverConfig, "rover"
    action_features = dict.fromkeys(("base.vel", *(f"arm{i}.pos" for i in range(13))), float)
    camera_names = ("cam_high", "cam_left_wrist", "cam_right_wrist")

    def get_observation(self):
        if SEEN["sent"] and not SEEN["sent"][-1]["base.vel"]:
            SEEN["stopped_while_running"].append(True)
            raise KeyboardInterrupt
        SEEN["commands_before_each_look"].append(len(SEEN["sent"]))
        frames = dict.fromkeys(self.camera_names, np.zeros((SIDE, SIDE, 3), np.uint8))
        return dict.fromkeys(self.action_features, 0.5) | frames

    def send_action(self, action):
        SEEN["sent"].append(action)
        return action
