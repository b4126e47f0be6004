"""The demo's robot as a ROS driver would show it, and its operator. It prints a JSON report.

With the clock "ticks", the world takes a step for each trajectory, so a busy machine changes
little. With "wall", it runs by itself and follows the trajectories as a joint controller would.
"""

import array
import json
import signal
import subprocess
import sys
import time

import numpy as np
import rclpy
from rclpy.node import Node
from rclpy.qos import DurabilityPolicy, QoSProfile
from sensor_msgs.msg import Image, JointState
from std_msgs.msg import Header, String
from std_srvs.srv import Trigger
from trajectory_msgs.msg import JointTrajectory

from pi0_demo.cameras import SIDE, photograph
from pi0_demo.world import Outcome, World

NAMES = ("x", "y", "opening")


class Robot(Node):
    def __init__(self, hz, clock):
        super().__init__("robot")
        self.hz, self.clock, self.world, self.is_live = hz, clock, World.start([0]), False
        self.trajectories, self.received_at, self.status = [], 0.0, ""
        self.silent, self.late_messages = (), []
        self.joints = self.create_publisher(JointState, "joint_states", 10)
        self.cameras = {c: self.create_publisher(Image, f"images/{c}", 5) for c in ("top", "wrist")}
        self.task = self.create_publisher(String, "pi0/task", 1)
        self.services_by_name = {
            name: self.create_client(Trigger, f"pi0/{name}") for name in ("start", "stop", "reset")
        }
        self.create_subscription(JointTrajectory, "joint_trajectory", self.on_trajectory, 100)
        latest = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)
        self.create_subscription(String, "pi0/status", self.on_status, latest)
        self.create_timer(1 / hz, self.tick)

    def on_status(self, message):
        self.status = message.data

    def on_trajectory(self, message):
        order = [message.joint_names.index(name) for name in NAMES]
        self.trajectories.append([[point.positions[i] for i in order] for point in message.points])
        self.received_at = time.monotonic()
        if self.clock == "ticks" and self.is_live:
            self.world.step(np.array(self.trajectories[-1][:1]))
            self.publish(self.readings())

    def tick(self):
        if self.clock == "wall" and self.is_live:
            points = self.trajectories[-1] if self.trajectories else self.world.state
            row = min(int((time.monotonic() - self.received_at) * self.hz), len(points) - 1)
            self.world.step(np.array([points[row]]))
        self.publish(self.readings() + self.late_messages)

    def readings(self):
        """The joints come in two messages and in reverse order, and the frames as BGR."""
        header = Header(stamp=self.get_clock().now().to_msg())
        x, y, opening = self.world.state[0].tolist()
        messages = [
            (self.joints, JointState(header=header, name=["opening"], position=[opening])),
            (self.joints, JointState(header=header, name=["y", "x", "head"], position=[y, x, 9.0])),
        ]
        for camera, frames in photograph(self.world).items():
            image = Image(header=header, height=SIDE, width=SIDE, step=3 * SIDE, encoding="bgr8")
            image.data = array.array("B", frames[0, ..., ::-1].tobytes())
            messages += [(self.cameras[camera], image)] * (camera not in self.silent)
        return messages

    def publish(self, messages):
        for publisher, message in messages:
            publisher.publish(message)

    def until(self, condition, seconds=90):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline, f"timed out; the node's status is {self.status!r}"
            rclpy.spin_once(self, timeout_sec=0.05)

    def call(self, name):
        self.until(self.services_by_name[name].service_is_ready)
        answer = self.services_by_name[name].call_async(Trigger.Request())
        self.until(answer.done)
        return answer.result().message

    def begin(self, seed):
        """The last scene's messages keep arriving, as from a slow driver."""
        self.is_live, self.late_messages = False, self.readings()
        self.world, self.trajectories = World.start([seed]), []
        while self.world.prompt(0) not in self.call("reset"):
            self.task.publish(String(data=self.world.prompt(0)))
        self.call("start")
        self.is_live = True

    def after_it_moves(self, interrupt):
        """Whether the trajectory is then replaced by one of its points."""
        self.begin(0)
        self.until(lambda: len(self.trajectories) > 5)
        interrupt()
        return self.is_cancelled()

    def is_cancelled(self):
        self.until(lambda: len(self.trajectories[-1]) == 1 and not self.status.startswith("mov"))
        return self.trajectories[-1][0] in self.trajectories[-2]


def operate(robot, node, episodes):
    report = {"outcomes": [], "cancelled": []}
    robot.until(lambda: robot.status == "stopped" and robot.count_publishers("joint_trajectory"))
    for seed in range(episodes):
        robot.begin(seed)
        robot.until(lambda: not robot.world.running[0] or robot.status.startswith("stopped:"))
        report["outcomes"].append(Outcome(robot.world.outcome[0]).name)
        report["longest_trajectory"] = max(map(len, robot.trajectories))
        robot.call("stop")
        robot.is_cancelled()

    def lose_a_camera():
        robot.silent, robot.is_live = ("wrist",), False
        robot.until(lambda: robot.status.startswith("stopped:"))
        robot.silent, report["without_a_camera"] = (), robot.status

    robot.begin(0)
    robot.until(lambda: len(robot.trajectories) > 5 and len(robot.trajectories[-1]) > 3)
    node.send_signal(signal.SIGSTOP)
    wake_at = time.monotonic() + 0.4
    robot.until(lambda: time.monotonic() > wake_at)
    sent = len(robot.trajectories)
    node.send_signal(signal.SIGCONT)
    robot.until(lambda: len(robot.trajectories) > sent + 3)  # so it also moves again
    report["around_a_stall"] = robot.trajectories[sent - 1 : sent + 1]

    for interrupt in (lambda: robot.call("stop"), lose_a_camera, node.terminate):
        report["cancelled"].append(robot.after_it_moves(interrupt))
    return report | {"exit_code": node.wait(30)}


def main(address, episodes, hz, clock):
    patient = ["max_sensor_age:=3", "allow_other_hz:=true"] if clock == "ticks" else []
    parameters = [f"address:={address}", f"hz:={hz}", "cameras:=[top,wrist]", "seed:=0", *patient]
    flags = [word for parameter in parameters for word in ("-p", parameter)]
    node = subprocess.Popen([sys.executable, "-m", "pi0_ros", "--ros-args", *flags])
    try:
        rclpy.init()
        print(json.dumps(operate(Robot(float(hz), clock), node, int(episodes))))
    finally:
        node.kill()


if __name__ == "__main__":
    main(*sys.argv[1:])
