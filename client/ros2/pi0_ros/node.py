"""Topics and services around one Controller. All callbacks run on one thread."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from rclpy.duration import Duration
from rclpy.node import Node
from rclpy.qos import DurabilityPolicy, QoSProfile, ReliabilityPolicy
from sensor_msgs.msg import CompressedImage, Image, JointState
from std_msgs.msg import String
from std_srvs.srv import SetBool, Trigger
from trajectory_msgs.msg import JointTrajectory, JointTrajectoryPoint

from pi0_client import PolicyError
from pi0_ros.parameters import Parameters
from pi0_ros.published import Published
from pi0_ros.readings import Readings, name_joints, name_topics

# Best effort, which can receive from any publisher. In a queue of one, a late message or another
# publisher's would push out the one that is wanted.
_SENSORS = QoSProfile(depth=10, reliability=ReliabilityPolicy.BEST_EFFORT)
_LATEST = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)
_LATE = "a tick came late, so the robot starts again from a new observation"


class PolicyNode(Node):
    def __init__(self) -> None:
        super().__init__("pi0")
        self._settings = settings = Parameters.declare(self)
        topics = name_topics(settings.cameras)
        self._controller = settings.make_controller()
        self._task, self._is_running, self._status = settings.task, False, ""
        self._readings = Readings()
        self._published: Published | None = None  # until it is cancelled

        self._trajectories = self.create_publisher(JointTrajectory, "joint_trajectory", 10)
        self._statuses = self.create_publisher(String, "~/status", _LATEST)
        self.create_subscription(JointState, "joint_states", self._on_joint_state, _SENSORS)
        kind, suffix = (CompressedImage, "/compressed") if settings.compressed else (Image, "")
        for camera, topic in topics.items():
            self.create_subscription(
                kind, topic + suffix, partial(self._on_image, camera), _SENSORS
            )
        self.create_subscription(String, "~/task", self._on_task, 1)
        for name, act in (("start", self._start), ("stop", self._stop), ("reset", self._reset)):
            self.create_service(Trigger, f"~/{name}", partial(self._on_service, act))
        self.create_service(SetBool, "~/finish", self._on_finish)
        self.create_timer(1 / settings.hz, self._tick)
        self._report("stopped")

    def close(self) -> None:
        self._stop()
        self._trajectories.wait_for_all_acked(Duration(seconds=1))
        self.get_logger().info(str(self._controller.statistics))
        self._controller.close()
        self.destroy_node()

    def _on_joint_state(self, message: Any) -> None:
        self._readings.add_joint_state(message)

    def _on_image(self, camera: str, message: Any) -> None:
        self._readings.add_image(camera, message)

    def _on_task(self, message: Any) -> None:
        self._task = message.data

    def _on_service(self, act: Callable[[], None], _: Any, response: Any) -> Any:
        act()
        response.success, response.message = True, f"{self._status}; the task is {self._task!r}"
        return response

    def _on_finish(self, request: Any, response: Any) -> Any:
        return self._on_service(partial(self._finish, request.data), request, response)

    def _finish(self, success: bool) -> None:
        self._stop()
        self._controller.reset(success)

    def _start(self) -> None:
        if not self._is_running:
            self._is_running = True
            self._reset()

    def _stop(self, status: str = "stopped") -> None:
        self._is_running = False
        self._cancel_trajectory()
        self._report(status)

    def _reset(self) -> None:
        self._controller.reset()
        self._start_afresh()
        if self._is_running:
            self._report("holding: the episode is starting")

    def _start_afresh(self) -> None:
        """Messages from before this moment show another scene, however late they arrive."""
        self._cancel_trajectory()
        self._controller.drop_actions()
        self._readings = Readings(since=self._now())

    def _tick(self) -> None:
        if not self._is_running:
            return
        try:
            problem = self._act()
        except PolicyError as error:
            self.get_logger().error(str(error))
            return self._stop(f"stopped: {error}")
        if problem:
            self._cancel_trajectory()
        self._report(f"holding: {problem}" if problem else "moving")

    def _act(self) -> str | None:
        """Publish this tick's trajectory, or say why there is none."""
        controller, readings, settings = self._controller, self._readings, self._settings
        if self._restart_if_late():
            return _LATE
        if (description := controller.description) is None:
            return controller.statistics.problem or "no replica has taken this robot yet"
        joints = name_joints(description, settings.state_joints, settings.joints)
        if missing := readings.missing(settings.cameras, joints.sensed):
            return f"no message with a stamp in this episode has come for {missing}"
        to_monotonic = time.monotonic() - self._now()
        stamps = {name: at + to_monotonic for name, at in readings.stamps(joints.sensed).items()}
        state = np.array(readings.state(joints.sensed))
        action = controller.step(readings.frames(), state, self._task, stamps=stamps)
        if self._restart_if_late():  # the stall may have come during this tick
            return _LATE
        if action is None:
            return controller.statistics.problem
        ahead = controller.pending()[: max(int(settings.lookahead * settings.hz), 0)]
        now = self._now()
        passed = self._published.to_skip(now) if self._published else 0
        if not (actions := [action, *ahead][passed:]):
            self._start_afresh()
            return _LATE
        self._trajectories.publish(self._trajectory(joints.commanded, actions))
        self._published = Published(joints.commanded, actions, now, settings.hz, passed)
        return None

    def _restart_if_late(self) -> bool:
        """During a stall the robot follows the lookahead, so the buffered actions are behind it."""
        if self._published is None or not self._published.is_overdue(self._now()):
            return False
        self._start_afresh()
        return True

    def _cancel_trajectory(self) -> None:
        """With the point that is due now. Controllers differ in what an empty trajectory means,
        and a gripper that was sent to its measured position would let go."""
        if (last := self._published) is not None:
            self._trajectories.publish(self._trajectory(last.joints, [last.target(self._now())]))
            self._published = None

    def _trajectory(self, joints: list[str], actions: list[Any]) -> Any:
        """It has no stamp, which means that it starts when it arrives."""
        points = [
            JointTrajectoryPoint(
                positions=action.tolist(),
                time_from_start=Duration(seconds=step / self._settings.hz).to_msg(),
            )
            for step, action in enumerate(actions, 1)
        ]
        return JointTrajectory(joint_names=joints, points=points)

    def _report(self, status: str) -> None:
        if status != self._status:
            self._status = status
            self._statuses.publish(String(data=status))
        if status.startswith("holding"):
            self.get_logger().info(status, throttle_duration_sec=2.0)

    def _now(self) -> float:
        return float(self.get_clock().now().nanoseconds / 1e9)
