"""Inside the namespace: a server, and beside it the robot, which starts the node."""

import subprocess
import sys

from testkit.server_process import ServerProcess

ros_python, *arguments = sys.argv[1:]
with ServerProcess("--checkpoint", "demo", "--max-batch", 1) as server:
    robot = [ros_python, "-m", "testkit.in_ros.robot", server.address, *arguments]
    subprocess.run(robot, check=True)
