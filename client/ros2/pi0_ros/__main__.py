import signal
import threading

import rclpy
from rclpy.executors import SingleThreadedExecutor
from rclpy.signals import SignalHandlerOptions

from pi0_ros.node import PolicyNode


def main() -> None:
    # rclpy's own handlers would shut ROS down before the node could tell the robot to hold.
    rclpy.init(signal_handler_options=SignalHandlerOptions.NO)
    ending = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: ending.set())
    try:
        node, executor = PolicyNode(), SingleThreadedExecutor()
    except ValueError as error:
        raise SystemExit(f"pi0_ros: {error}") from None
    executor.add_node(node)
    try:
        while not ending.is_set():
            executor.spin_once(timeout_sec=0.1)
    finally:
        node.close()
        rclpy.shutdown()


if __name__ == "__main__":
    main()
