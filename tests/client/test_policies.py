"""Choosing a policy, taking its updates and reporting outcomes, against real servers."""

import asyncio
import contextlib
import json
import socket
import sys
import time

import pytest

from pi0_client import AsyncPolicyClient, Observation, PolicyClient, UnknownPolicy
from pi0_client.commands import ctl, load
from pi0_client.commands.relay import Faults, Relay
from pi0_client.link import connection, failover
from pi0_client.recording.entries import Event
from pi0_client.recording.reader import Exchange, read_recording
from pi0_proto import policy_pb2 as pb
from pi0_server.access.access import Access
from testkit import modelled
from testkit.policies_file import loaded, with_canary
from testkit.waiting import wait_until
from testkit.wire import metric
from tests.client.arm import IMAGES
from tests.client.conftest import QUICK

pytestmark = pytest.mark.usefixtures("unpaced")

OBSERVATION = Observation(IMAGES, [0] * 14, "count")


class Loader(modelled.ModelledLoader):
    """Two of its checkpoints have recipes of their own."""

    SLICES = 0

    def start(self, settings, in_slice=None):
        policy = super().start(settings, in_slice)
        changes = {
            "smaller": {"action_horizon": 20, "cameras": policy.transforms.recipe.cameras[:2]},
            "faster": {"control_hz": 30.0},
        }.get(policy.fingerprint)
        return modelled.modelled_policy(QUICK, policy.fingerprint, **changes) if changes else policy


@pytest.fixture
def start(serve):
    with contextlib.ExitStack() as stack:

        def start(port=0, **settings):
            own = stack.enter_context(contextlib.ExitStack())
            access = Access(is_open_on_loopback=True)
            server = own.enter_context(serve(None, port, access, loader=Loader("zero"), **settings))
            server.crash = own.close
            server.shut_down = lambda: asyncio.run_coroutine_threadsafe(
                server.drain(60), server.task.get_loop()
            )
            return server

        yield start


@pytest.fixture
def update(policies):
    def update(checkpoint, *servers):
        policies.write(fold=checkpoint)
        for server in servers:
            wait_until(lambda s=server: ("fold", checkpoint, "current") in loaded(s.metrics_url))

    return update


def checkpoint_of(robot):
    return robot.policy.statistics.policy_name, robot.policy.statistics.fingerprint


def episodes(server, fingerprint):
    series = 'pi0_policy_episodes_total{{fingerprint="{}",name="fold",outcome="{}"}}'
    return [metric(server, series.format(fingerprint, end)) for end in ("success", "failure")]


def test_each_client_gets_the_policy_that_it_names(start, policies, arm):
    server = start(policies=policies.write(fold="f1", café="c1"))
    (robot := arm(server, policy="fold")).move(1)
    assert checkpoint_of(robot) == ("fold", "f1")
    with PolicyClient(server.address, policy=" cafe\u0301") as client:
        chunks = [client.infer(*OBSERVATION[:3]), *client.infer_many([OBSERVATION] * 2)]
    assert {(chunk.policy_name, chunk.fingerprint) for chunk in chunks} == {("café", "c1")}

    async def describe():
        async with AsyncPolicyClient(server.address, policy="fold") as client:
            return await client.describe()

    assert asyncio.run(describe()).fingerprint == "f1"


@pytest.mark.parametrize("name", ["flod", None])
def test_a_wrong_or_missing_name_is_refused_with_the_list(start, policies, arm, name):
    server = start(policies=policies.write(fold="f1", pick="p1"))
    with PolicyClient(server.address, policy=name) as client:
        with pytest.raises(UnknownPolicy, match=r"fold.*pick"):
            client.describe()
    (robot := arm(server, policy=name)).stand_until("pick")
    with pytest.raises(UnknownPolicy, match=r"fold.*pick"):
        robot.policy.wait(0.01)


def test_a_server_that_ignores_the_name_serves_no_named_robot(start, arm, monkeypatch):
    server, describe = start(checkpoint="f1"), connection.Connection._describe
    monkeypatch.setattr(
        connection.Connection, "_describe", lambda self, _, t: describe(self, pb.Choice(), t)
    )
    arm(server, policy="fold").stand_until("too old to tell")


@pytest.mark.parametrize("names", [("", ""), ("fold", "pick"), ("fold", "")])
def test_replicas_that_differ_are_not_chosen_from_even_if_one_is_slow(start, arm, names):
    fold = start(checkpoint="f1", policy_name=names[0])
    pick = start(checkpoint="p1", policy_name=names[1])
    with Relay(pick.address, Faults(jitter=(0.1, 0.1))) as slow:
        (robot := arm(fold, slow)).stand_until("serve different ones")
        with pytest.raises(UnknownPolicy, match=f"{fold.address} has .*f1"):
            robot.policy.wait(0.01)
        with pytest.raises(UnknownPolicy, match="serve different ones"):
            load.run_load([fold.address, slow.address], 1, 50, 1)
        pick.crash()  # as at the end of a rolling update
        robot.move(1)


def test_a_slow_name_hides_no_replica(start, arm, monkeypatch):
    ports = [start(checkpoint=name).address.split(":")[1] for name in ("f1", "p1")]
    look_up = socket.getaddrinfo

    def slowly(_, __, **options):
        time.sleep(0.2)
        return [entry for port in ports for entry in look_up("127.0.0.1", port, **options)]

    monkeypatch.setattr(socket, "getaddrinfo", slowly)
    arm(f"localhost:{ports[0]}").stand_until("serve different ones")


def test_one_name_or_one_fingerprint_makes_one_policy(start, arm):
    named = start(checkpoint="f1", policy_name="fold")
    arm(named, start(checkpoint="f2", policy_name="fold")).move(1)
    arm(named, start(checkpoint="f1")).move(1)


def start_beside_a_late_replica(start, arm, name="", late_name=""):
    first = start(checkpoint="f1", policy_name=name)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        port = unused.getsockname()[1]
        (robot := arm(first, f"127.0.0.1:{port}")).move(1)
    start(port, checkpoint="other", policy_name=late_name)
    return first, robot


@pytest.mark.parametrize("name", ["", "fold"])
def test_a_rolling_update_is_taken_at_the_next_episode(start, arm, name):
    old, robot = start_beside_a_late_replica(start, arm, name, name)
    drained = old.shut_down()
    robot.move(60)
    assert robot.policy.statistics.fingerprint == "f1"
    robot.policy.reset()
    robot.move(1)
    assert robot.policy.statistics.fingerprint == "other"
    drained.result(60)


@pytest.mark.parametrize(
    ("names", "problem"), [(("", ""), "was not shut down"), (("fold", "pick"), "pick")]
)
def test_a_crash_never_leads_to_what_may_be_another_policy(start, arm, caplog, names, problem):
    first, robot = start_beside_a_late_replica(start, arm, *names)
    assert "without knowing what" in caplog.text
    first.crash()
    robot.policy.reset()
    robot.stand_until(problem)
    assert robot.position == 1


def test_a_robot_that_named_none_keeps_its_policy_when_another_is_added(start, policies, arm):
    (robot := arm(server := start(policies=policies.write(fold="f1")))).move(1)
    policies.write(fold="f2", pick="p1")
    wait_until(lambda: len(loaded(server.metrics_url)) == 3)
    robot.move(30)
    robot.policy.reset()
    robot.move(1)
    assert checkpoint_of(robot) == ("fold", "f2")


@pytest.mark.parametrize("new", ["f2", "smaller"])
def test_an_update_is_taken_at_reset_and_outcomes_go_to_their_own(
    start, policies, update, arm, new, tmp_path
):
    server, chunks = start(policies=policies.write(fold="f1")), []
    robot = arm(server, record=tmp_path, on_chunk=lambda chunk, _: chunks.append(chunk.fingerprint))
    robot.move(1)
    update(new, server)
    robot.move(60)
    robot.policy.reset(success=False)
    before = len(chunks)
    robot.move(60)
    robot.policy.reset(success=True)
    robot.policy.reset(success=True)  # an episode with no chunk
    robot.policy.close()
    assert set(chunks[:before]) == {"f1"} and set(chunks[before:]) == {new}
    assert (episodes(server, "f1"), episodes(server, new)) == ([0, 1], [1, 0])
    entries = list(read_recording(tmp_path))
    outcomes = [e.text for e in entries if isinstance(e, Event) and e.kind == "outcome"]
    assert outcomes == ["failure with 'fold' (f1)", f"success with 'fold' ({new})"]
    assert {e.request.message.choice.policy for e in entries if isinstance(e, Exchange)} == {"fold"}


def test_an_update_that_does_not_suit_the_robot_is_passed_over(
    start, policies, update, arm, caplog
):
    (robot := arm(server := start(policies=policies.write(fold="f1")))).move(1)
    for new, taken in (("faster", "f1"), ("f2", "f2")):
        update(new, server)
        robot.move(30)
        robot.policy.reset()
        robot.move(1)
        assert checkpoint_of(robot) == ("fold", taken)
    assert "keeps its old checkpoint" in caplog.text and "trained at 30 Hz" in caplog.text


def test_failover_keeps_an_episodes_checkpoint(start, policies, update, arm, monkeypatch):
    monkeypatch.setattr(failover, "_BALANCE_SECONDS", (600, 600))
    servers = [start(policies=policies.write(fold="f1")) for _ in range(2)]
    (robot := arm(*servers)).move(1)
    used, other = sorted(servers, key=lambda s: s.address != robot.policy.statistics.address)
    arm(other).move(1)  # so that it keeps the old checkpoint
    update("f2", *servers)
    used.crash()
    robot.move(100)
    assert checkpoint_of(robot) == ("fold", "f1")
    robot.policy.reset(success=True)
    robot.move(1)
    assert checkpoint_of(robot) == ("fold", "f2")
    wait_until(lambda: episodes(other, "f1") == [1, 0])


@pytest.mark.parametrize("arrives", [False, True])
def test_an_outcome_is_counted_once_when_its_stream_breaks(start, arm, monkeypatch, arrives):
    server, send = start(checkpoint="f1", policy_name="fold"), connection.Connection.send

    def send_and_break(self, request):
        if request.HasField("episode"):
            if arrives:
                send(self, request).result()
            self.close()
        return send(self, request)

    monkeypatch.setattr(connection.Connection, "send", send_and_break)
    (robot := arm(server)).move(1)
    robot.policy.reset(success=True)
    robot.policy.close()
    assert episodes(server, "f1") == [1, 0]


def test_close_waits_for_an_outcome_on_a_slow_link(start, arm):
    server = start(checkpoint="f1", policy_name="fold")
    with Relay(server.address, Faults()) as relay:
        (robot := arm(relay)).move(1)
        relay.faults = Faults(jitter=(0.7, 0.7))
        robot.policy.reset(success=False)
        robot.policy.close()
        assert episodes(server, "f1") == [0, 1]


def test_an_unclear_outcome_is_refused_once_the_actions_are_dropped(start, arm):
    (robot := arm(start(checkpoint="f1"))).move(1)
    with pytest.raises(ValueError, match="True, False or None"):
        robot.policy.reset("false")
    assert robot.policy.statistics.buffered == 0


def test_a_policy_client_that_reconnects_keeps_its_policy(start, caplog):
    server = start(checkpoint="f1", policy_name="fold")
    port = int(server.address.split(":")[1])
    with PolicyClient(server.address) as client:
        client.describe()
        server.crash()
        server = start(port, checkpoint="f2", policy_name="fold")
        wait_until(lambda: client.describe().fingerprint == "f2")
        assert "now serves another checkpoint" in caplog.text
        server.crash()
        start(port, checkpoint="p1", policy_name="pick")
        with pytest.raises(UnknownPolicy):
            wait_until(lambda: not client.describe())


def test_a_policy_client_takes_no_other_checkpoint_that_has_no_name(start):
    server = start(checkpoint="f1")
    port = int(server.address.split(":")[1])
    with PolicyClient(server.address) as client:
        client.describe()
        server.crash()
        server = start(port, checkpoint="p1")
        for _ in range(2):
            with pytest.raises(UnknownPolicy, match=r"another task's.*new client"):
                wait_until(lambda: not client.describe())
        server.crash()
        start(port, checkpoint="f1")
        assert client.describe().fingerprint == "f1"


def test_the_commands_know_policies_and_canaries(
    start, policies, arm, capsys, caplog, tmp_path, monkeypatch
):
    caplog.set_level("WARNING", "pi0_client")  # so that the level which pi0-load sets is undone
    server = start(policies=policies.write(fold=with_canary("f1", "f2", 1), pick="p1"))
    (robot := arm(server, policy="fold", name="left", record=tmp_path)).move(1)
    assert ctl.main(["robots", server.address]) == 0
    assert capsys.readouterr().out.splitlines()[1].split()[:4] == ["left", "fold", "f2", "(canary)"]
    robot.policy.close()
    for flags, answered in (([], ("fold", "f2")), (["--policy", "pick"], ("pick", "p1"))):
        assert ctl.main(["replay", server.address, str(tmp_path), "--json", *flags]) == 0
        (chunk,) = json.loads(capsys.readouterr().out)["chunks"]
        assert (chunk["policy_name"], chunk["fingerprint"]) == answered
    monkeypatch.setattr(sys, "argv", ["", server.address, "--policy=pick", "--seconds=0.5"])
    load.main()
    assert "1 admitted" in capsys.readouterr().out
    policies.write(fold="f3@none")
    wait_until(
        lambda: not ctl.main(["robots", server.address]) and "none" in capsys.readouterr().err
    )


def test_a_replica_that_is_down_is_logged_once_however_often_the_robot_searches(
    replica, arm, caplog
):
    first = arm(full := replica({1: 3.0}))
    wait_until(lambda: first.policy.description)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        robot = arm(full, f"127.0.0.1:{unused.getsockname()[1]}")
        wait_until(lambda: robot.policy.statistics.refused_joins >= 3)
    assert caplog.text.count("without knowing what") == 1
