"""Run in ROS's Python, inside a network namespace: end episodes through `~/finish`."""

from unittest import mock

import rclpy
from rclpy.executors import SingleThreadedExecutor
from std_srvs.srv import SetBool

from pi0_client import settings
from pi0_ros.node import PolicyNode

rclpy.init(args=["--ros-args", "-p", "cameras:=top"])
with mock.patch.object(settings, "Controller") as made:
    node, operator = PolicyNode(), rclpy.create_node("operator")
executor, finish = SingleThreadedExecutor(), operator.create_client(SetBool, "pi0/finish")
executor.add_node(node)
executor.add_node(operator)
assert finish.wait_for_service(60)
for success in (True, False):
    answer = finish.call_async(SetBool.Request(data=success))
    executor.spin_until_future_complete(answer, 60)
    assert answer.result().message.startswith("stopped")
assert made().reset.call_args_list == [mock.call(True), mock.call(False)]
