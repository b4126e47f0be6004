"""The chart's and the image's --host=0.0.0.0, in a network that has only IPv6 or only IPv4."""

import subprocess
import sys

import pytest

from pi0_client import PolicyClient
from pi0_demo.simulated_robot import SimulatedRobot
from testkit.server_process import ServerProcess, http_get
from tests.deployment.tools import ROOT, program

NETWORKS = {
    "[fd00::1]": "ip -4 address flush dev lo && ip address add fd00::1/128 dev lo nodad",
    "127.0.0.1": "echo 1 > /proc/sys/net/ipv6/conf/all/disable_ipv6",
}


@pytest.mark.parametrize("host", NETWORKS)
def test_every_port_answers(host):
    program("ip")
    isolated = program("unshare"), "--map-root-user", "--net"
    if subprocess.run([*isolated, "true"]).returncode:
        pytest.skip("this user may not make a network namespace")
    script = f'ip link set lo up && {NETWORKS[host]} && exec "$@"'
    command = *isolated, "sh", "-c", script, "sh", sys.executable, "-m", __name__, host
    subprocess.run(command, cwd=ROOT, check=True, timeout=120)


def call_every_port(host):
    addresses = subprocess.check_output(["ip", "-brief", "address", "show", "lo"], text=True)
    assert {":" in address for address in addresses.split()[2:]} == {":" in host}  # one family
    ports = "--port=50051", "--metrics-port=9464", "--openpi-port=8000"
    with ServerProcess("--checkpoint=demo", "--host=0.0.0.0", "--allow-anonymous", *ports):
        for path in ("9464/healthz", "9464/readyz", "9464/metrics", "8000/healthz"):
            assert http_get(f"http://{host}:{path}")[0] == 200
        robot = SimulatedRobot(0)
        with PolicyClient(f"{host}:50051") as client:
            assert client.infer(robot.frames(), robot.joints(), robot.task).actions.shape == (50, 3)


if __name__ == "__main__":
    call_every_port(sys.argv[1])
