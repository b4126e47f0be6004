"""Seeing and holding robots, on real servers. These check order and outcome, not time."""

import contextlib
import dataclasses
import json
import signal
import socket
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

from pi0_client import Controller, Credentials, PolicyClient, RobotHeld
from pi0_client.commands import ctl
from pi0_model.errors import SetupError
from pi0_proto import policy_pb2 as pb
from pi0_server.access.access import Access, read_access
from pi0_server.fleet import roster
from pi0_server.settings import Settings
from testkit import wire
from testkit.modelled import modelled_policy
from testkit.waiting import wait_until
from tests.conftest import HeldEngine

OPEN = Access(is_open_on_loopback=True)
IMAGES = {"cam_high": np.zeros((224, 224, 3), np.uint8)}
OPTIONS = {"stop_and_wait": True, "absent_cameras": ["cam_left_wrist", "cam_right_wrist"]}
ROBOT_TOKEN, OPERATOR_TOKEN = "r" * 20, "o" * 20


@pytest.fixture(scope="module")
def ramp():
    return modelled_policy({8: 0.001})


@pytest.fixture
def replica(serve, ramp):
    with serve(dataclasses.replace(ramp, engine=(engine := HeldEngine(ramp.engine))), 0, OPEN) as s:
        s.engine = engine
        yield s
        engine.gate.set()


@pytest.fixture
def run(capsys):
    def run(*words, timeout=30):
        capsys.readouterr()
        status = ctl.main([*map(str, words), "--json", "--timeout", str(timeout)])
        return status, json.loads(capsys.readouterr().out)["robots"]

    return run


def step(robot, position=0):
    return robot.step(IMAGES, [position, *[0] * 13], "count")


def first_action(robot, position=0):
    return wait_until(lambda: (action := step(robot, position)) is not None and [action[0]])[0]


def test_24_robots_stay_held_through_failover_and_a_restart(serve, ramp, run):
    with contextlib.ExitStack() as stack, contextlib.ExitStack() as first_replica:
        a = first_replica.enter_context(serve(ramp, 0, OPEN))
        with serve(ramp, 0, OPEN) as b:
            both = [a.address, b.address]
            fleet = [
                stack.enter_context(Controller(both, name=f"arm-{n // 2}", **OPTIONS))
                for n in range(24)
            ]
            assert [first_action(robot) for robot in fleet] == [0] * 24
            assert all(len(robot.pending()) for robot in fleet)

            status, robots = run("hold", *both, "--all", "--reason", "a person")
            assert status == 0 and [robot["confirmed"] for robot in robots] == [True] * 24
            assert not any(len(robot.pending()) for robot in fleet)
            fleet.append(stack.enter_context(Controller(both, name="late", **OPTIONS)))
            wait_until(lambda: fleet[-1].description)
            assert all(step(robot) is None for robot in fleet)
            assert all("a person" in robot.statistics.problem for robot in fleet)
            requests = [robot.statistics.requests for robot in fleet]
        wait_until(lambda: all(robot.statistics.address == a.address for robot in fleet))
        first_replica.close()
        wait_until(lambda: not any(robot.statistics.address for robot in fleet))

        with serve(ramp, int(b.address.rpartition(":")[2]), OPEN):
            wait_until(lambda: [r["state"] for r in run("robots", b.address)[1]] == ["held"] * 25)
            for robot in fleet:
                robot.reset()
                robot.wait(0.001)
                assert step(robot) is None and robot.statistics.held
            assert requests == [robot.statistics.requests for robot in fleet]
            assert run("resume", b.address, "--all")[0] == 0
            assert [first_action(robot, 7) for robot in fleet] == [7] * 25
            stack.close()


def test_a_hold_by_name_and_one_that_ends_between_two_ticks(replica, run, capsys):
    odd = "cafe\u0301 \x1b[2J\n"
    with (
        Controller(replica.address, name=odd + "1", **OPTIONS) as one,
        Controller(replica.address, name="other", **OPTIONS) as other,
    ):
        assert first_action(one) == first_action(other) == 0
        for order in ("hold", "resume"):
            status, robots = run(order, replica.address, "--robot", "caf\xe9 \x1b[2J\n1")
            assert (status, len(robots)) == (0, 1)
        assert step(other)[0] == 1
        assert step(one, 9) is None and first_action(one, 9) == 9

        assert run("hold", replica.address, "--robot", "a slip") == (1, [])
        assert run("hold", replica.address, "--all", "--reason", "long \udcff" * 999)[0] == 0
        assert run("resume", replica.address, "--robot", "other")[0] == 0
        assert first_action(other, 4) == 4 and step(one) is None
        assert ctl.main(["robots", replica.address]) == 0
        _, first, second = capsys.readouterr().out.splitlines()
        assert first.startswith("caf\xe9 \\x1b[2J\\n1") and " held " in first and " ms " in second
    assert run("robots", replica.address) == (0, [])


def test_other_clients_get_no_chunk_not_even_one_that_was_running(replica, run):
    request = pb.InferRequest(
        frames=[wire.raw_frame(*next(iter(IMAGES.items())))], state=[0] * 14, prompt="count"
    )
    with (
        wire.open_stream(replica.address) as plain,
        wire.open_stream(replica.address) as nameless,
        PolicyClient(replica.address) as client,
    ):
        wait_until(lambda: wire.metric(replica, "pi0_streams") == 2)
        assert run("robots", replica.address) == (0, [])  # either may yet join with a name
        assert nameless.ask(wire.join(0, 0)).HasField("joined")
        replica.engine.gate.clear()
        plain.send(request)
        wait_until(lambda: replica.engine.batches)
        status, robots = run("hold", replica.address, "--all")
        assert status == 1
        assert {(r["name"], r["confirmed"]) for r in robots} == {("127.0.0.1", False)}
        replica.engine.gate.set()
        assert plain.answer().error.code == pb.ERROR_CODE_HELD
        with pytest.raises(RobotHeld, match="an operator holds"):
            client.infer(IMAGES, [0] * 14, "count")
        nameless.send(request)
        assert [next(nameless.responses).notice for _ in range(2)] == [pb.NOTICE_WORKING] * 2

        assert run("resume", replica.address, "--all")[0] == 0
        assert nameless.answer().HasField("superseded") and replica.engine.batches == [1]
        assert nameless.ask(request).HasField("chunk") and plain.ask(request).HasField("chunk")


def test_a_robot_that_freezes_or_dies_is_cut_off_and_does_not_confirm(replica, run, monkeypatch):
    def listed():
        return {robot["name"]: robot["state"] for robot in run("robots", replica.address)[1]}

    script = (
        f"import pi0_client; r = pi0_client.Controller({replica.address!r}, name='%s'); input()"
    )
    frozen, polite = (
        subprocess.Popen([sys.executable, "-c", script % name], stdin=subprocess.PIPE)
        for name in ("frozen", "polite")
    )
    try:
        wait_until(lambda: listed() == {"frozen": "idle", "polite": "idle"})
        polite.communicate(b"\n")
        frozen.send_signal(signal.SIGSTOP)
        monkeypatch.setattr(roster, "CUT_OFF_SECONDS", 0.2)
        wait_until(lambda: time.sleep(0.05) or listed() == {"frozen": "cut_off"})
        assert wire.metric(replica, "pi0_robots") == 0
        status, (robot,) = run("hold", replica.address, "--all", timeout=1)
        assert (status, robot["confirmed"]) == (1, False)
    finally:
        for process in (frozen, polite):
            process.kill()
            process.wait()
    wait_until(lambda: wire.metric(replica, "pi0_streams") == 0)
    assert wire.metric(replica, "pi0_robots_cut_off") == 1


def test_only_an_operators_token_lists_holds_or_resumes(serve, ramp, run, tmp_path):
    robots, operators = tmp_path / "robots", tmp_path / "operators"
    robots.write_text(ROBOT_TOKEN)
    operators.write_text(OPERATOR_TOKEN)

    def access(**settings):
        return read_access(Settings(checkpoint="any", **settings))

    assert access().operator(None)
    for settings in (
        {"token_file": robots},
        {"operator_token_file": operators},
        {"host": "0.0.0.0", "allow_anonymous": True},
    ):
        assert not any(map(access(**settings).operator, (None, f"Bearer {ROBOT_TOKEN}")))
    with pytest.raises(SetupError, match="in both"):
        access(token_file=robots, operator_token_file=robots)

    with (
        serve(ramp, 0, access(token_file=robots, operator_token_file=operators)) as server,
        Controller(server.address, credentials=Credentials(token=ROBOT_TOKEN), **OPTIONS) as robot,
    ):
        first_action(robot)
        for words in (["robots"], ["hold", "--all"], ["resume", "--all"]):
            assert run(*words, server.address, "--token-file", robots) == (1, [])
            assert run(*words, server.address) == (1, [])
        assert step(robot) is not None
        assert run("hold", server.address, "--all", "--token-file", operators)[0] == 0
        assert step(robot) is None


def test_a_slow_name_delays_no_other_replicas_hold(replica, monkeypatch, capsys):
    look_up, may_answer = socket.getaddrinfo, threading.Event()

    def slowly(host, *rest, **options):
        if host == "localhost":
            may_answer.wait(30)
        return look_up("127.0.0.1", *rest, **options)

    monkeypatch.setattr(socket, "getaddrinfo", slowly)
    slow = replica.address.replace("127.0.0.1", "localhost")
    words = [slow, replica.address, "--all", "--timeout"]
    with Controller(replica.address, **OPTIONS) as robot:
        first_action(robot)
        assert ctl.main(["resume", *words, "0.5"]) == 1
        assert f"{slow}: looking up this name took over 0.5 s" in capsys.readouterr().err
        (command := threading.Thread(target=ctl.main, args=[["hold", *words, "60"]])).start()
        wait_until(lambda: robot.statistics.held)
        assert command.is_alive()
        may_answer.set()
        command.join()
        assert "1 of 1 robots confirmed" in capsys.readouterr().out
