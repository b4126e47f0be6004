"""The loop to copy for a real robot."""

from pi0_client import Controller
from pi0_demo.simulated_robot import SimulatedRobot


def run_episode(policy: Controller, robot: SimulatedRobot) -> None:
    policy.reset()
    try:
        while robot.is_running():
            action = policy.step(images=robot.frames(), state=robot.joints(), prompt=robot.task)
            robot.hold() if action is None else robot.send(action)
            robot.wait_for_tick()
    finally:
        robot.hold()
    policy.reset(success=robot.has_succeeded())
