"""`lerobot-rollout` on a robot: a Controller, behind LeRobot's InferenceEngine."""

import functools
import logging
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from lerobot.inference import InferenceEngine, create_inference_engine
from lerobot.robots.sim_robot import SimRobot
from lerobot.rollout import EpisodicStrategy, RolloutStrategy, context
from lerobot.utils.constants import OBS_STATE
from numpy.typing import NDArray

from lerobot_policy_pi0serve.configuration_pi0serve import Pi0ServeConfig
from lerobot_policy_pi0serve.matching import match_robot, uses_degrees
from pi0_client import PolicyError
from pi0_client.control.options import Options

log = logging.getLogger(__name__)

_QUIET_SECONDS = 2.0  # of holding, between two log lines that say why


def install() -> None:
    """LeRobot's choice of engines is closed, and a policy can neither hold the robot nor learn its
    rate and its joints' names. So this wraps the function that makes a rollout's engine."""
    context.create_inference_engine = _create_engine
    # Nor is an engine told when its loop ends. A base would drive on while an episode is saved.
    for strategy in RolloutStrategy.__subclasses__():
        strategy.run = _pausing_afterwards(strategy.run)
    EpisodicStrategy._policy_loop = _pausing_afterwards(EpisodicStrategy._policy_loop)


def _pausing_afterwards(loop: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(loop)
    def run(strategy: Any, ctx: Any, **options: Any) -> None:
        try:
            loop(strategy, ctx, **options)
        finally:
            if isinstance(ctx.policy.inference, ControllerEngine):
                ctx.policy.inference.pause()

    return run


def _create_engine(inference: Any, **parts: Any) -> Any:
    config, robot = parts["policy"].config, parts["robot_wrapper"]
    if not isinstance(config, Pi0ServeConfig) or isinstance(robot.inner, SimRobot):
        return create_inference_engine(inference, **parts)
    (renaming,) = parts["preprocessor"].steps
    return ControllerEngine(
        config, robot, renaming.rename_map, parts["dataset_features"],
        parts["ordered_action_keys"], parts["task"], parts["fps"],
    )  # fmt: skip


class ControllerEngine(InferenceEngine):
    """It is made before the robot is connected, so a mismatch is refused before anything moves."""

    def __init__(
        self, config: Pi0ServeConfig, robot: Any, rename_map: dict[str, str],
        features: dict[str, Any], action_keys: list[str], task: str, fps: float,
    ) -> None:  # fmt: skip
        super().__init__(task)
        description = config.description
        rate = Options(hz=fps, allow_other_hz=config.allow_other_hz)
        if rate.rate_problem(description):
            raise PolicyError(
                f"the checkpoint was trained at {description.control_hz:g} Hz, so at --fps={fps:g} "
                "the robot would move at the wrong speed. Change --fps, or pass "
                "--policy.allow_other_hz=true if you mean that"
            )
        self._action_keys = action_keys
        self._match = functools.partial(
            match_robot, features=features, action_keys=action_keys,
            absent=config.absent_cameras, rename_map=rename_map,
            must_be_degrees=uses_degrees(robot.inner) and not config.allow_other_units,
        )  # fmt: skip
        self._matching = self._match(description)
        self._robot = robot
        if robot.supports_command_hold or robot.supports_position_hold:
            robot.configure_hold()
        self._last_action: NDArray[np.float32] | None = None  # until the robot is told to hold
        self._is_paused, self._quiet_until = False, 0.0
        self._controller = config.make_controller(fps)

    @property
    def control_thread_owns_policy(self) -> bool:
        """So LeRobot pauses this engine while it saves an episode."""
        return False

    def start(self) -> None:
        """The Controller has been looking for a replica since it was made."""

    def stop(self) -> None:
        try:
            self._stop_moving()
        finally:
            log.info("pi0-serve: %s", self._controller.statistics)
            self._controller.close()

    def reset(self) -> None:
        self._stop_moving()
        self._controller.reset()
        self._discard_task_change()
        self._quiet_until = time.monotonic() + _QUIET_SECONDS

    def pause(self) -> None:
        self._is_paused = True
        self._stop_moving()

    def resume(self) -> None:
        if self._is_paused:  # someone may have moved the robot meanwhile
            self._is_paused = False
            self.reset()

    def dispatch_allowed(self) -> bool:
        return not (self._is_paused or self.hold_for_planner())

    def acknowledge_hold(self) -> None:
        self._stop_moving()

    def get_action(self, obs_frame: dict[str, Any] | None) -> torch.Tensor | None:
        action = None
        try:
            if obs_frame is not None:
                action = self._step(obs_frame)
        finally:
            if action is None:
                self._stop_moving()
        if action is None:
            self._say_why_it_holds()
            return None
        self._last_action, self._quiet_until = action, time.monotonic() + _QUIET_SECONDS
        return torch.tensor(action)

    def _step(self, frame: dict[str, Any]) -> NDArray[np.float32] | None:
        task, _ = self._take_task()
        if (description := self._controller.description) is None:
            return None
        if description.fingerprint != self._matching.fingerprint:  # a canary, or an update
            self._matching = self._match(description)
        matching = self._matching
        images = {name: frame[key] for key, name in matching.cameras.items()}
        state: NDArray[np.float32] = frame[OBS_STATE][matching.state_order]
        if (action := self._controller.step(images, state, task)) is None:
            return None
        self._set_dispatched_task(task)
        return action[matching.action_order]

    def _stop_moving(self) -> None:
        """LeRobot sends nothing on a tick with no action, and a base would keep its velocity."""
        robot, last, self._last_action = self._robot, self._last_action, None
        if last is None or not robot.is_connected or robot.hardware_failure:
            return
        if robot.supports_hold:
            robot.hold()
        elif any(key.endswith(".vel") for key in self._action_keys):
            targets = zip(self._action_keys, last.tolist(), strict=True)
            robot.send_action({key: 0.0 if key.endswith(".vel") else at for key, at in targets})

    def _say_why_it_holds(self) -> None:
        if (now := time.monotonic()) > self._quiet_until:
            self._quiet_until = now + _QUIET_SECONDS
            log.warning("the robot is holding: %s", self._controller.statistics.problem)
