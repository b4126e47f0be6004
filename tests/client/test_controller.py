"""Controller against real servers. Slow control rates keep these about order, not about speed."""

import gc
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

from pi0_client import (
    Controller,
    InferenceFailed,
    InvalidObservation,
    PolicyError,
    UnsafeAction,
)
from pi0_client.commands.load import Report, most_robots
from pi0_client.commands.relay import Faults, Relay
from pi0_client.control import pace
from pi0_client.link import connection, failover
from pi0_server.batching import watchdog
from testkit import modelled
from testkit.server_process import ServerProcess
from testkit.waiting import wait_until
from testkit.wire import metric
from tests.client.arm import CAMERAS, HZ, IMAGES, Arm

pytestmark = pytest.mark.usefixtures("unpaced")


def port_of(server):
    return int(server.address.split(":")[1])


def split(servers, arm):
    """The server that the arm uses, then the other."""
    return sorted(servers, key=lambda server: server.address != arm.policy.statistics.address)


def test_a_robot_that_ticks_at_another_rate_is_told(replica, arm, monkeypatch, caplog):
    monkeypatch.setattr(pace, "_WINDOW_SECONDS", 0)
    robot = arm(replica(), hz=0.01)
    robot.move(10)
    assert robot.policy.statistics.tick_hz > 0.02 and "but hz is 0.01" in caplog.text


def test_a_real_policy_is_continuous_across_chunks(server, case):
    def largest_jump(rtc):
        taken, jumps = [], []

        def compare(new, _):
            dropped = policy.statistics.dropped_chunks
            if taken and taken[-1][1] == dropped:  # so it was asked for at the last one's row 25
                jumps.append(np.abs(new.actions[0] - taken[-1][0].actions[25]).max())
            taken.append((new, dropped))

        with Controller(server.address, HZ, rtc=rtc, on_chunk=compare) as policy:
            while len(jumps) < 3:
                policy.step(**case.observation)
                policy.wait()
                time.sleep(0.005)
        return max(jumps)

    assert largest_jump(rtc=True) < 0.2 * largest_jump(rtc=False)


def test_large_frames_are_copied_resized_and_sent_only_when_due(replica, arm, monkeypatch):
    sent, post = [], connection.Connection.post
    monkeypatch.setattr(
        connection.Connection, "post", lambda s, *a: (sent.append(a[0]), post(s, *a))[1]
    )
    robot, frame = arm(replica(), compress=False), np.zeros((480, 640, 3), np.uint8)
    while robot.position < 70:
        frame[:] = 7
        robot.tick(dict.fromkeys(CAMERAS, frame))
        frame[:] = 99  # the camera's driver reuses its buffer
        robot.policy.wait()
        time.sleep(0.005)
    frames = [f for request in sent for f in request.frames]
    assert {f.raw.rgb for f in frames} == {bytes([7]) * 168 * 224 * 3}
    assert len(frames) == 3 * 3


def test_it_replans_after_n_action_steps_if_that_is_fewer(replica, arm):
    robot = arm(replica(n_action_steps=10))
    robot.move(10)
    assert robot.policy.statistics.requests == 1
    robot.move(1)
    assert robot.policy.statistics.requests == 2


def test_with_nothing_fresh_it_returns_none_and_then_goes_on(replica, arm):
    robot = arm(server := replica())
    robot.move(1)
    server.engine.gate.clear()
    robot.move(49)
    assert all(action is None for action in robot.tick_for(10))
    assert robot.policy.statistics.starved_ticks == 10
    server.engine.gate.set()
    robot.move(60)


@pytest.mark.parametrize("event", ["prompt", "reset", "drop_actions", "pause"])
def test_old_actions_are_dropped_even_those_on_their_way(replica, arm, event):
    robot, prompt = arm(server := replica()), "other" if event == "prompt" else "count"
    robot.move(1)
    server.engine.gate.clear()
    robot.move(30)
    wait_until(lambda: len(server.engine.batches) >= 2)
    robot.identity = 1  # any action from before would now fail the arm's check
    if event in ("reset", "drop_actions"):
        getattr(robot.policy, event)()
    if event == "pause":
        time.sleep(1.1)
    assert robot.tick(prompt=prompt) is None
    server.engine.gate.set()
    robot.move(5, prompt=prompt)


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ({"images": IMAGES | {"cam_high": np.full((9, 9, 3), 200.0)}}, "floats in 0..1"),
        ({"images": {"cam_high": IMAGES["cam_high"]}}, "cam_left_wrist.*missing"),
        ({"state": [np.nan] * 14}, "not finite"),
    ],
)
def test_a_refusal_clears_the_buffer_and_raises_once(replica, arm, bad, cause):
    robot = arm(replica())
    robot.move(25)
    with pytest.raises(InvalidObservation, match=cause):
        robot.policy.step(**{"images": IMAGES, "state": [0] * 14, "prompt": "count"} | bad)
        robot.position += 1
        wait_until(lambda: robot.tick() is None and False)
    assert robot.policy.statistics.buffered == 0
    robot.move(30)
    assert robot.policy.statistics.refused_observations == 1


def test_an_absent_camera_must_be_named_and_a_seen_one_stays_required(replica, arm):
    server, two = replica(), {name: IMAGES[name] for name in CAMERAS[:2]}
    with pytest.raises(InvalidObservation, match=r"cam_right_wrist.*absent_cameras"):
        arm(server).move(1, images=two)
    robot = arm(server, absent_cameras=["cam_right_wrist"])
    robot.move(1, images=two)
    robot.move(30)
    server.stop()
    replica(port=port_of(server))
    with pytest.raises(InvalidObservation, match="cam_right_wrist"):
        robot.move(100, images=two)


def test_another_control_rate_is_refused_unless_allowed(replica, arm):
    server = replica(control_hz=30.0)
    with pytest.raises(PolicyError, match=r"trained at 30 Hz.*allow_other_hz"):
        arm(server).move(1)
    arm(server, allow_other_hz=True).move(1)


def test_stop_and_wait_for_a_simulator(replica, arm):
    robot = arm(replica(), stop_and_wait=True, replan_after=5)
    for _ in range(20):
        while robot.tick() is None:
            robot.policy.wait()
    counts = robot.policy.statistics
    assert (robot.position, counts.chunks, counts.starved_ticks) == (20, 4, 0)


def test_waiting_for_a_slow_chunk_is_no_pause(replica, arm):
    robot = arm(replica({1: 0.4}), hz=50)
    for _ in range(4):  # to connect, to ask, and to take the chunk
        if robot.tick() is None:
            robot.policy.wait()
    assert robot.position >= 1


def test_one_server_error_is_retried_and_three_are_raised(replica, arm):
    robot = arm(server := replica())
    server.engine.failures = [RuntimeError()]
    robot.move(10)
    server.engine.failures = [RuntimeError()] * 3
    with pytest.raises(InferenceFailed):
        robot.move(100)
    robot.move(10)


def test_it_waits_for_a_server_and_survives_its_restart(replica, arm):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        port = unused.getsockname()[1]
        robot = arm(f"127.0.0.1:{port}")
        assert robot.tick() is None
        with pytest.raises(PolicyError, match=f"{port} is unavailable"):
            wait_until(lambda: "unavailable" in robot.policy.statistics.problem)
            robot.policy.wait(0.01)
    for _ in range(2):
        server = replica(port=port)
        robot.move(60)
        server.stop()


def test_a_full_replica_sends_robots_to_another(replica, arm):
    full, free = replica({1: 0.05}), replica()
    greedy = {"hz": 12, "replan_after": 1}  # 60% of the first replica each
    arm(full, **greedy).move(1)
    waiting = arm(full, **greedy)
    wait_until(lambda: waiting.policy.statistics.refused_joins)
    assert waiting.tick() is None and "full" in waiting.policy.statistics.problem
    assert metric(full, "pi0_robots") == 1 <= metric(full, "pi0_robots_refused_total")
    for robot in [arm(full, free, **greedy) for _ in range(4)]:
        robot.move(1)
        assert robot.policy.statistics.address == free.address


def test_a_new_replica_behind_one_name_gets_its_share(replica, arm, monkeypatch):
    servers, lookup = [replica()], socket.getaddrinfo

    def with_fleet_name(host, port, *more, **options):
        ports = [s.address.split(":")[1] for s in servers] if host == "fleet.test" else [port]
        return [entry for p in ports for entry in lookup("127.0.0.1", p, *more, **options)]

    monkeypatch.setattr(socket, "getaddrinfo", with_fleet_name)
    monkeypatch.setattr(failover, "_BALANCE_SECONDS", (0.1, 0.3))
    fleet = [arm("fleet.test:1", identity=i) for i in range(6)]
    for robot in fleet:
        robot.move(1)
    servers.append(replica())
    wait_until(lambda: [r.tick() for r in fleet] and metric(servers[1], "pi0_robots") == 3)


def test_a_stuck_engine_loses_its_robots_and_then_its_life(replica, arm, monkeypatch):
    monkeypatch.setattr(watchdog, "BATCH_HANG_SECONDS", 3)
    robot = arm(*(servers := [replica(), replica()]))
    robot.move(1)
    stuck, healthy = split(servers, robot)
    stuck.engine.gate.clear()
    robot.move(100)
    assert robot.policy.statistics.address == healthy.address
    wait_until(stuck.task.done)
    assert "hung" in str(stuck.task.exception())


@pytest.mark.parametrize("allowed", [False, True])
def test_a_checkpoint_changes_only_between_episodes_unless_allowed(replica, arm, allowed):
    robot = arm(old := replica(fingerprint="old"), allow_checkpoint_change=allowed)
    robot.move(1)
    old.stop()
    replica(port=port_of(old), fingerprint="new")
    if not allowed:
        robot.stand_until("another checkpoint")
        assert robot.position <= 50
        robot.policy.reset()
    robot.move(60)
    assert robot.policy.description.fingerprint == robot.policy.statistics.fingerprint == "new"


def test_without_a_name_it_never_moves_to_a_different_interface(replica, arm):
    robot = arm(old := replica(), allow_checkpoint_change=True)
    robot.move(1)
    old.stop()
    replica(port=port_of(old), action_horizon=40)
    robot.policy.reset()
    robot.stand_until("horizon")
    assert robot.position == 1


def test_chunks_of_one_action_need_stop_and_wait(replica, arm):
    server = replica(action_horizon=1, n_action_steps=1)
    with pytest.raises(PolicyError, match=r"every other tick.*stop_and_wait"):
        arm(server).move(1)
    arm(server, stop_and_wait=True).move(3)


def test_a_replica_that_only_adds_the_robots_own_rate_takes_it_over(replica, arm):
    robot = arm(old := replica())
    robot.move(1)
    old.stop()
    replica(port=port_of(old), control_hz=float(HZ))
    robot.move(100)
    assert robot.policy.description.control_hz == HZ


def test_a_slow_link_gets_jpeg_and_a_second_replica_changes_nothing(replica, arm):
    with Relay([replica().address, replica().address], Faults(megabits=4)) as relay:
        robot = arm(*relay.addresses, hz=50)
        while robot.position < 100:
            robot.tick_for(1)
        counts = robot.policy.statistics
        assert counts.jpeg_quality == 90 and relay.bytes_sent < 1.5 * 3 * 224 * 224 * 3


def test_a_changing_prompt_does_not_flood_a_slow_link(replica, arm):
    with Relay(replica().address, Faults(megabits=4)) as relay:
        robot = arm(relay, compress=False)
        robot.policy.wait()
        assert all(robot.tick_for(1, prompt=f"step {i}") == [None] for i in range(100))
        assert "the prompt changed" in robot.policy.statistics.problem
        robot.move(1)
        assert relay.bytes_sent < 8 * 3 * 224 * 224 * 3


def test_guards_and_stamps_reach_the_loop(replica, arm):
    robot = arm(replica(), limits=(-1, 9))
    with pytest.raises(UnsafeAction, match="would go to 10"):
        robot.move(20)
    with pytest.raises(InvalidObservation, match="'cam_high' is too old"):
        robot.policy.step(IMAGES, [0] * 14, "count", stamps={"cam_high": time.time() - 5})


def test_an_error_in_on_chunk_is_the_callers_own(replica, arm):
    errors = [InvalidObservation("the caller's")]

    def fail_once(chunk, seconds):
        if errors:
            raise errors.pop()

    robot = arm(replica(), on_chunk=fail_once)
    with pytest.raises(InvalidObservation, match="the caller's"):
        robot.move(1)
    robot.move(30)
    assert robot.policy.statistics.refused_observations == 0


def test_it_goes_on_after_an_interrupt_that_the_caller_caught(replica, arm, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt  # not by a signal, which a background job ignores

    robot = arm(replica())
    robot.move(25)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(type(robot.policy._link), "submit", interrupt)
        robot.move(25)
    assert robot.tick() is None and "KeyboardInterrupt" in robot.policy.statistics.problem
    robot.move(60)


def test_a_controller_that_is_dropped_gives_up_its_threads_and_its_place(replica):
    server, before = replica(), set(threading.enumerate())
    Arm(Controller(server.address, HZ)).move(1)
    gc.collect()
    wait_until(lambda: metric(server, "pi0_robots") == 0)
    wait_until(lambda: all("pi0-" not in t.name for t in set(threading.enumerate()) - before))


def run_robot(script, *arguments, **environment):
    start = "import os, sys\nfrom pi0_client import Controller\npolicy = Controller(sys.argv[1])\n"
    command = [sys.executable, "-c", start + script, *arguments]
    return subprocess.check_output(command, env=os.environ | environment, text=True, timeout=120)


def test_a_forked_child_is_told_why_it_gets_no_action(replica):
    script = """
policy.wait()
if os.fork() == 0:
    print(policy.step({}, [0] * 14, "count"), policy.statistics.problem, flush=True)
    policy.close()
    os._exit(0)
os.wait()
"""
    assert run_robot(script, replica().address).startswith(
        "None this Controller was made before a fork"
    )


def test_no_proxy_may_name_the_host(replica):
    with socket.create_server(("127.0.0.1", 0)) as silent_proxy:
        proxy = f"http://127.0.0.1:{silent_proxy.getsockname()[1]}"
        name = replica().address.replace("127.0.0.1", "localhost")
        script = "policy.wait(20); print(policy.statistics.address)"
        assert run_robot(script, name, grpc_proxy=proxy, no_proxy="localhost").startswith("127.")


@pytest.fixture(scope="module")
def survivor():
    with ServerProcess(command=modelled.command("h100")) as server:
        yield server


@pytest.mark.parametrize(
    "number", [signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM], ids=lambda s: s.name
)
def test_every_robot_goes_on_when_a_replica_fails(survivor, arm, number):
    """tests/client/link has how soon it moves, and benchmarks.fleet counts the starved ticks."""
    with ServerProcess("--drain-seconds", 600, command=modelled.command("h100")) as failing:
        fleet = [arm(failing, survivor, identity=i) for i in range(20)]

        def move_all(goal):
            wait_until(lambda: [r.tick() for r in fleet] and min(r.position for r in fleet) >= goal)

        move_all(20)
        assert failing.address in {robot.policy.statistics.address for robot in fleet}
        failing.process.send_signal(number)
        move_all(max(robot.position for robot in fleet) + 100)
        if number == signal.SIGTERM:
            assert failing.process.wait(60) == 0  # since its robots have left, not after 600 s
        failing.process.kill()
    assert {robot.policy.statistics.address for robot in fleet} == {survivor.address}


def test_pi0_load(survivor):
    flags = [survivor.address, "--robots", "3", "--hz", "20", "--seconds", "3", "--json"]
    flags += ["--jitter-ms", "20-30"]
    output = subprocess.check_output(
        [sys.executable, "-m", "pi0_client.commands.load", *flags], timeout=120
    )
    report = json.loads(output)
    assert (report["admitted"], report["refused"]) == (3, 0)
    assert (
        report["ticks"] > 0
        and 52 + 40 <= report["latency_ms"]["p50"] <= report["latency_ms"]["p99"]
    )


@pytest.mark.parametrize("capacity", [0, 1, 5, 22, 1024])
def test_the_search_finds_the_most_robots(capacity):
    def trial(robots):
        return Report(robots, min(robots, capacity), 0, 50, 0, 0, {}, 0, 0, 0, 0)

    assert most_robots(trial, start=4)[0] == capacity
