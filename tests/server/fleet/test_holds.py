"""A hold outlasts the process that took it."""

import asyncio
import socket

import numpy as np
import pytest

from pi0_client import PolicyClient, RobotHeld
from pi0_client.commands import ctl
from pi0_model.errors import SetupError
from pi0_server.fleet.holds import Holds
from testkit.server_process import ServerProcess


def order(file, name, reason):
    holds = Holds(file)
    holds.set(name, reason)
    asyncio.run(holds.save())
    return holds


def test_orders_are_read_back_until_none_holds_anyone(tmp_path):
    file = tmp_path / "cache/holds.json"
    order(file, None, "a person")
    order(file, "café", None)
    assert [Holds(file).reason_for(name) for name in ("café", "other")] == [None, "a person"]
    order(file, None, None)
    assert not list(file.parent.iterdir())


def test_a_damaged_file_stops_the_start_and_a_failing_disk_stops_no_hold(tmp_path, caplog):
    (file := tmp_path / "holds.json").write_text("{")
    with pytest.raises(SetupError, match="operator's hold; delete it"):
        Holds(file)
    assert order(file / "below-a-file.json", "arm", "why").reason_for("arm") == "why"
    assert "cannot be saved" in caplog.text


def test_a_client_that_keeps_asking_gets_no_actions_after_a_crash(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def start():
        flags = "--checkpoint", "demo", "--device", "cpu", "--port", port
        return ServerProcess(*flags, env={"XDG_CACHE_HOME": str(tmp_path)})

    def ask():
        policy = client.describe()
        frames = {camera.key: np.zeros((64, 64, 3), np.uint8) for camera in policy.cameras}
        return client.infer(frames, np.mean(policy.state_ranges, 0), "go")

    server = start()  # it takes the order while it loads
    try:
        ctl.main(["hold", server.address, "--all", "--reason", "a person", "--timeout", "60"])
    finally:
        server.process.kill()
        server.process.wait()
    with start() as server, PolicyClient(server.address) as client:
        with pytest.raises(RobotHeld, match="a person"):
            ask()
        ctl.main(["resume", server.address, "--all", "--timeout", "60"])
        assert len(ask().actions) and not list(tmp_path.glob("*/holds-*"))
