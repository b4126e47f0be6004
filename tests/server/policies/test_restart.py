"""A real server gets past faults that spoil its process."""

import socket
import sys

from pi0_client import PolicyClient
from testkit.server_process import ServerProcess

COMMAND = sys.executable, "-m", "tests.server.policies.faulty_gpu"
FLAGS = "--checkpoint", "demo", "--device", "cpu"


def test_it_restarts_one_path_lower_on_the_same_ports_and_keeps_the_first_error():
    with socket.socket() as a, socket.socket() as b, socket.socket() as c:
        ports = []
        for flag, free in (("--port", a), ("--metrics-port", b), ("--openpi-port", c)):
            free.bind(("127.0.0.1", 0))
            ports += flag, free.getsockname()[1]
    faults = {"FAULTS": "kernel,capture,sound"}
    server = ServerProcess(*FLAGS, *ports, command=COMMAND, env=faults)
    # Connections that are open at a restart must not keep its ports taken.
    waiting = [socket.create_connection(("127.0.0.1", port)) for port in ports[1::2]]
    with server, PolicyClient(server.address) as client:
        assert client.describe().engine.startswith("sound")
    for connection in waiting:
        connection.close()
    assert server.log.count(f"listening on {server.address}") == 3
    assert "stream is capturing" in server.log
    assert "fallback is 'RuntimeError: CUDA error: an illegal memory access" in server.log


def test_with_no_path_left_it_exits_with_the_first_error():
    server = ServerProcess(*FLAGS, command=COMMAND, env={"FAULTS": "kernel,capture"})
    try:
        server.wait_for("cannot start: .*capturing; the first error was: .*illegal memory access")
        assert server.process.wait(30) == 1
    finally:
        server.process.kill()
