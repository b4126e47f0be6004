"""LeRobot's commands and the ROS 2 node, in real time. It needs a quiet machine."""

import argparse
import re
import tempfile
from pathlib import Path

from testkit import in_lerobot, in_ros, modelled
from testkit.server_process import ServerProcess

HZ = 50


def successes(outcomes):
    return f"{outcomes.count('SUCCESS')} of {len(outcomes)} episodes succeeded"


def starved(log):
    ticks, starved_ticks = re.search(r"\(ticks=(\d+).* starved_ticks=(\d+)", log).groups()
    return f"{starved_ticks} of {ticks} ticks starved"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lerobot-python", default=".venv-lerobot/bin/python")
    parser.add_argument("--ros-python", default=".venv-ros/bin/python")
    parser.add_argument("--episodes", type=int, default=20)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with (
            ServerProcess("--checkpoint", "demo") as demo,
            ServerProcess(command=modelled.command("h100")) as h100,
        ):
            rollout = in_lerobot.rollout_of_the_demo(
                demo.address, folder / "dataset", arguments.episodes, HZ
            )
            commands = {count: ["time-chunks", h100.address, count, "5"] for count in ("1", "64")}
            ran = in_lerobot.run(arguments.lerobot_python, folder, commands | {"rollout": rollout})
        one, many, rolled = ran["1"]["returned"], ran["64"]["returned"], ran["rollout"]
        print(
            f"Evaluation, on a modelled H100: {one:.1f} chunks/s for 1 environment, "
            f"{many:.1f} for 64 ({many / one:.2f} times)"
        )
        print(f"lerobot-rollout: {successes(rolled['outcomes'])}, {starved(rolled['printed'])}")
        report = in_ros.run(arguments.ros_python, folder, arguments.episodes, HZ, "wall")
        print(f"ROS 2: {successes(report['outcomes'])}, {starved(report['log'])}")


if __name__ == "__main__":
    main()
