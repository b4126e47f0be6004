"""The demo's task over ROS 2, in a network namespace, so that discovery reaches nothing else."""

import json
import os
import subprocess
import sys
from pathlib import Path

_ONLY_LOOPBACK = 'ip link set lo up multicast on && ip route add 224.0.0.0/4 dev lo && exec "$@"'


def run(ros_python, folder, episodes, hz, clock):
    """`clock` is "ticks" or "wall"; see robot.py. Return the robot's report and the node's log."""
    settings = {
        "ROS_AUTOMATIC_DISCOVERY_RANGE": "SYSTEM_DEFAULT",
        "FASTDDS_BUILTIN_TRANSPORTS": "UDPv4",  # shared memory would reach outside the namespace
        "ROS_LOG_DIR": str(folder),
        "OMP_NUM_THREADS": "1",
    }
    result = subprocess.run(
        [
            *("unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child"),
            *("sh", "-c", _ONLY_LOOPBACK, "sh", sys.executable, "-m", __name__),
            *map(str, (ros_python, episodes, hz, clock)),
        ],
        cwd=Path(__file__).parents[2],
        env=os.environ | settings,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.returncode == 0, result.stderr[-5000:]
    return json.loads(result.stdout.splitlines()[-1]) | {"log": result.stderr}
