"""Choosing a policy, taking its updates and reporting outcomes, against real servers."""

import asyncio
import contextlib
import json
import socket
import sys
import time

import pytest

from pi0_client import (
    AsyncPolicyClient,
    Observation,
    PolicyClient,
    PolicyError,
    ServerUnavailable,
    UnknownPolicy,
)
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
JOINTS = tuple("abcdefghijklmn")


class Loader(modelled.ModelledLoader):
    """Some of its checkpoints have recipes of their own."""

    def start(self, settings, in_slice=None):
        policy = super().start(settings, in_slice)
        changes = {
            "smaller": {"action_horizon": 20, "cameras": policy.transforms.recipe.cameras[:2]},
            "faster": {"control_hz": 30.0},
            "fastest": {"control_hz": 60.0},
            "forwards": {"action_names": JOINTS},
            "backwards": {"action_names": JOINTS[::-1]},
        }.get(policy.fingerprint)
        return modelled.modelled_policy(QUICK, policy.fingerprint, **changes) if changes else policy


class Proxy(Relay):
    """Like a Kubernetes Service, it sends only new connections to a new `target`."""

    def __init__(self, target):
        self.target = target
        super().__init__(target, Faults())

    async def _relay(self, _, *streams):
        await super()._relay(self.target, *streams)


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


def port_of(server):
    return int(server.address.split(":")[1])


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
    ("names", "problem"),
    [
        (("", ""), "was not shut down"),
        (("fold", ""), "was not shut down"),
        (("fold", "pick"), "pick"),
    ],
)
def test_a_crash_never_leads_to_what_may_be_another_policy(start, arm, caplog, names, problem):
    first, robot = start_beside_a_late_replica(start, arm, *names)
    assert "without knowing what" in caplog.text
    first.crash()
    robot.policy.reset()
    robot.stand_until(problem)
    assert robot.position == 1


def test_a_shutdown_never_leads_from_a_named_policy_to_a_stranger(start, arm):
    first, robot = start_beside_a_late_replica(start, arm, "fold", "")
    first.shut_down()
    robot.tick_for(20)
    first.crash()
    robot.policy.reset()
    robot.stand_until("was not replaced")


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
    port = port_of(server)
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


def test_a_policy_client_follows_an_update_with_no_names_and_says_so(start, caplog):
    old, new = start(checkpoint="f1"), start(checkpoint="f2")
    with Proxy(old.address) as proxy, PolicyClient(proxy.address) as client:
        assert client.infer(*OBSERVATION[:3]).fingerprint == "f1"
        proxy.target = new.address
        old.shut_down().result(60)
        wait_until(lambda: client.describe().fingerprint == "f2")
        assert client.infer(*OBSERVATION[:3]).fingerprint == "f2"
    assert "another checkpoint, f2, in place of f1" in caplog.text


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


def test_infer_many_keeps_its_checkpoint_through_an_update(start, policies, update):
    server = start(policies=policies.write(fold="f1"))
    with PolicyClient(server.address) as client:
        client.infer_many([OBSERVATION] * 2)
        update("f2", server)
        time.sleep(0.5)  # an unused checkpoint would be freed by now
        assert {chunk.fingerprint for chunk in client.infer_many([OBSERVATION] * 3)} == {"f1"}


def test_infer_many_goes_on_after_its_checkpoint_is_freed(start, policies, update, caplog):
    server = start(policies=policies.write(fold="f1"))
    with PolicyClient(server.address) as client:
        client.describe()
        update("f2", server)
        wait_until(lambda: len(loaded(server.metrics_url)) == 1)
        with pytest.raises(ServerUnavailable):
            client.infer_many([OBSERVATION] * 3)
        assert {chunk.fingerprint for chunk in client.infer_many([OBSERVATION] * 3)} == {"f2"}
    assert "now serves another checkpoint" in caplog.text


@pytest.mark.parametrize(
    ("old", "new", "change"),
    [("forwards", "backwards", "action_names"), ("faster", "fastest", "control_hz")],
)
def test_a_policy_client_never_takes_other_joints_or_another_rate(start, old, new, change):
    server = start(checkpoint=old)
    with PolicyClient(server.address) as client:
        client.describe()
        server.crash()
        start(port_of(server), checkpoint=new)
        for _ in range(2):
            with pytest.raises(PolicyError, match=change):
                wait_until(lambda: client.describe().fingerprint == new)


def test_a_name_that_the_server_drops_strands_nobody(start, arm):
    """As when a release that began to name its policy is rolled back."""
    server = start(checkpoint="f1", policy_name="fold")
    (robot := arm(server)).move(1)
    with PolicyClient(server.address) as client:
        client.describe()
        server.crash()
        server = start(port_of(server), checkpoint="f1")
        robot.move(60)
        assert client.infer(*OBSERVATION[:3]).fingerprint == "f1"


def test_a_rollback_to_a_checkpoint_with_no_name_is_taken_at_reset(start, arm, caplog):
    server = start(checkpoint="f2", policy_name="fold")
    (robot := arm(server)).move(1)
    server.crash()
    start(port_of(server), checkpoint="f1")
    robot.policy.drop_actions()
    robot.stand_until("only after reset()")
    robot.policy.reset()
    robot.move(1)
    assert checkpoint_of(robot) == (None, "f1") and "from 'fold' (f2) to f1" in caplog.text


def test_an_outcome_is_counted_when_a_checkpoint_gains_a_name_in_mid_episode(start, arm):
    (robot := arm(server := start(checkpoint="f1"))).move(1)
    server.crash()
    server = start(port_of(server), checkpoint="f1", policy_name="fold")
    robot.move(60)
    robot.policy.reset(success=True)
    robot.policy.close()
    assert episodes(server, "f1") == [1, 0]


@pytest.mark.parametrize("last_is", ["shut_down", "crash"])
def test_a_list_of_replicas_with_no_names_is_updated_one_by_one(start, arm, monkeypatch, last_is):
    monkeypatch.setattr(failover, "_BALANCE_SECONDS", (600, 600))
    servers = [start(checkpoint="f1") for _ in range(2)]
    (robot := arm(*servers)).move(1)
    last, first = sorted(servers, key=lambda s: s.address != robot.policy.statistics.address)
    first.crash()
    start(port_of(first), checkpoint="f2")
    robot.move(60)
    assert checkpoint_of(robot) == (None, "f1")
    getattr(last, last_is)()
    robot.tick_for(20)
    robot.policy.reset()
    robot.move(1)
    assert checkpoint_of(robot) == (None, "f2")


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_replicas_with_no_names_are_updated_behind_one_address(start, arm, host, caplog):
    old, new = start(checkpoint="f1"), start(checkpoint="f2")
    with Proxy(old.address) as proxy:
        (robot := arm(f"{host}:{port_of(proxy)}")).move(1)
        proxy.target = new.address
        drained = old.shut_down()
        robot.move(60)
        assert checkpoint_of(robot) == (None, "f1")
        robot.policy.reset()
        robot.move(1)
        assert checkpoint_of(robot) == (None, "f2")
        drained.result(60)
    assert "from f1 to f2" in caplog.text
