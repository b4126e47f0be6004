"""Changes to the policies file, under a real server."""

import gc
import json
import threading
import weakref
from functools import partial
from unittest.mock import Mock

import grpc
import pytest

from pi0_model.checkpoint.load import open_checkpoint
from pi0_model.engine.fallback import DeviceFaultError, Failures
from pi0_model.engine.host import Host
from pi0_model.errors import NotEnoughMemoryError, SetupError
from pi0_proto import policy_pb2 as pb
from pi0_proto.policy_pb2_grpc import OperatorServiceStub
from pi0_server.access.access import Access
from pi0_server.batching.scheduler import Scheduler
from pi0_server.catalog import catalog, updater
from pi0_server.monitoring.policies import FREED_CHECKPOINTS
from pi0_server.policies import loading
from pi0_server.policies.loader import DeviceLostError
from pi0_server.policies.loading import CheckpointLoader
from testkit import reference, wire
from testkit.modelled import ModelledLoader
from testkit.policies_file import loaded, with_canary
from testkit.waiting import wait_until
from tests.server.catalog.test_choice import asking, refusal
from tests.server.monitoring.test_metrics import series

OPEN = Access(is_open_on_loopback=True)


@pytest.fixture
def loader():
    return ModelledLoader("zero", slices=1)


@pytest.fixture
def live(serve, policies, loader):
    with serve(policies=policies.write(fold="v1"), loader=loader, access=OPEN) as server:
        yield server


def wait_for(server, *checkpoints):
    wait_until(lambda: loaded(server.metrics_url) == {tuple(c.split()) for c in checkpoints})


def problems(server):
    with grpc.insecure_channel(server.address) as channel:
        return OperatorServiceStub(channel).ListRobots(pb.ListRobotsRequest()).list.problems


def joining(rate=0, deadline_ms=0, **choice):
    request = wire.join(rate, deadline_ms)
    request.choice.MergeFrom(pb.Choice(**choice))
    return request


@pytest.mark.parametrize(
    ("join", "notice"),
    [(joining(policy="fold"), pb.NOTICE_OUTDATED), (wire.join(0, 0), pb.NOTICE_DRAINING)],
)
def test_a_robot_is_told_and_keeps_its_checkpoint_until_it_leaves(
    live, policies, loader, case, join, notice
):
    with wire.open_stream(live.address) as stream:
        assert stream.ask(join).joined.fingerprint == "v1"
        policies.write(fold="v2")
        assert next(stream.responses).notice == notice
        wait_for(live, "fold v1 old", "fold v2 current")
        assert stream.ask(wire.request_for(case)).chunk.fingerprint == "v1"
        assert wire.describe(live.address).fingerprint == "v2"
        assert wire.metric(live, 'pi0_policy_robots{fingerprint="v1",name="fold"}') == 1
        with wire.open_stream(live.address) as from_another_replica:
            assert from_another_replica.ask(joining(fingerprint="v1")).joined.fingerprint == "v1"
            assert next(from_another_replica.responses).notice == pb.NOTICE_OUTDATED
    wait_until(lambda: loader.stopped == ["v1"])
    assert wire.describe(live.address, fingerprint="v1").fingerprint == "v2"


def test_when_its_time_runs_out_a_stream_gets_its_answer_and_then_ends(
    serve, policies, loader, case
):
    policies.write(fold="v1@slow", pick="p1")
    with serve(policies=policies.path, loader=loader, keep_old_seconds=0) as server:
        with wire.open_stream(server.address) as stream:
            stream.send(asking(case, policy="fold"))
            wait_until(lambda: server._service.available_pipeline().dispatcher.watchdog._hang)
            policies.write(pick="p1")
            assert stream.answer().chunk.fingerprint == "v1"
            code, details = refusal(stream.answer)
        assert code == grpc.StatusCode.FAILED_PRECONDITION and "its time has run out" in details
        wait_until(lambda: loader.stopped == ["v1"])
        assert wire.metric(server, "pi0_streams_expired_total") == 1
        assert (
            "choose one of 'pick'"
            in refusal(partial(wire.describe, server.address, policy="fold"))[1]
        )


def test_promotion_rollback_and_a_new_name_load_nothing(live, policies, loader):
    with wire.open_stream(live.address) as stream:
        stream.ask(joining())
        policies.write(fold=with_canary("v1", "v2", 0.1))
        wait_for(live, "fold v1 current", "fold v2 canary")
        policies.write(fold=with_canary("v1", "v2", 0.5))
        share = 'pi0_policy_canary_share{fingerprint="v2",name="fold"}'
        wait_until(lambda: wire.metric(live, share) == 0.5)
        policies.write(fold="v2")
        wait_for(live, "fold v1 old", "fold v2 current")
        policies.write(fold="v1", tidy="v2")
        wait_for(live, "fold v1 current", "tidy v2 current")
    assert (loader.started, loader.stopped) == (["v1", "v2"], [])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"fold": {"checkp', "not valid JSON"),
        (None, "cannot read"),
        ('{"fold": {"checkpoint": "v2@bad"}}', "for 'fold': there is no model"),
        ('{"fold": {"checkpoint": "v1"}, "pick": {"checkpoint": "p1@bad"}}', "for 'pick'"),
        (json.dumps({"fold": with_canary("v1", "v2@bad", 1)}), "for 'fold'"),
        (json.dumps({n: {"checkpoint": "v2@bad"} for n in ("fold", "a")}), "for 'fold' and 'a'"),
    ],
)
def test_a_bad_update_changes_nothing_and_shows(live, policies, caplog, text, cause):
    policies.path.write_text(text) if text else policies.path.unlink()
    wait_until(lambda: wire.metric(live, "pi0_policies_problems") == 1)
    assert cause in problems(live)[0] and caplog.text.count(cause) == 1
    assert loaded(live.metrics_url) == {("fold", "v1", "current")}
    assert wire.describe(live.address, robot="arm").fingerprint == "v1"
    policies.write(fold="v1")
    wait_until(lambda: wire.metric(live, "pi0_policies_problems") == 0)


def test_a_canary_with_other_joints_gets_no_robots(serve, policies):
    def entry(recipe_name, **recipe):
        policies.path.with_name(recipe_name).write_text(json.dumps(recipe))
        return {"checkpoint": "demo", "recipe": recipe_name}

    names = open_checkpoint("demo").recipe.action_names
    canary = entry("new.json", action_names=names[::-1], num_steps=3) | {"share": 1}
    policies.write(reach=entry("old.json") | {"canary": canary})
    with serve(policies=policies.path, access=OPEN) as server:
        assert "differs from that policy in action_names" in problems(server)[0]
        current = wire.describe(server.address).fingerprint
        assert wire.describe(server.address, robot="arm").fingerprint == current
        entry("new.json", num_steps=3)  # only the recipe's file changes
        wait_until(lambda: wire.describe(server.address, robot="arm").fingerprint != current)
        assert not problems(server)


def test_a_canary_that_only_runs_differently_gets_just_its_share(live, policies):
    """Both have one fingerprint, so that alone cannot tell the server which a robot asks for."""

    def robots_by_role():
        with wire.open_stream(live.address) as one, wire.open_stream(live.address) as other:
            one.ask(joining(robot="arm-8", fingerprint="v1"))  # in the share
            other.ask(joining(robot="arm-0", fingerprint="v1"))
            return {version.role: version.robots for version in live._catalog.versions}

    canary = {"checkpoint": "v1", "dtype": "bfloat16", "share": 0.25}
    policies.write(fold={"checkpoint": "v1", "canary": canary})
    wait_for(live, "fold v1 current", "fold v1 canary")
    assert robots_by_role() == {"current": 1, "canary": 1}


def test_a_canary_whose_successor_fails_still_takes_a_lower_share(live, policies):
    policies.write(fold=with_canary("v1", "v2", 1))
    wait_for(live, "fold v1 current", "fold v2 canary")
    policies.write(fold=with_canary("v1", "v3@bad", 0))
    wait_until(lambda: problems(live))
    assert wire.describe(live.address, robot="arm").fingerprint == "v1"


def test_a_failed_load_is_tried_again(live, policies, loader, monkeypatch):
    monkeypatch.setattr(updater, "RETRY_SECONDS", (0.02, 0.1))
    loader.failure = SetupError("its files are still being copied")
    policies.write(fold="v1", pick="p1")
    wait_until(lambda: wire.metric(live, 'pi0_policy_loads_total{outcome="failed"}') >= 2)
    code, _ = refusal(partial(wire.describe, live.address, policy="pick"))
    assert code == grpc.StatusCode.UNAVAILABLE
    loader.failure = None
    wait_for(live, "fold v1 current", "pick p1 current")
    assert not problems(live)


def test_a_load_that_lacked_memory_is_tried_again_once_some_is_freed(
    live, policies, loader, monkeypatch
):
    monkeypatch.setattr(updater, "RETRY_SECONDS", (1e6, 1e6))
    with wire.open_stream(live.address) as stream:
        stream.ask(joining())
        loader.failure = NotEnoughMemoryError("too little memory")
        policies.write(pick="p1")
        wait_until(lambda: problems(live))
        loader.failure = None
    wait_for(live, "pick p1 current")


def test_a_load_that_breaks_the_device_stops_the_server(live, policies, loader):
    loader.failure = DeviceLostError("an illegal memory access")
    policies.write(fold="v2")
    wait_until(live.task.done)
    assert live.task.exception() is loader.failure


def test_a_slow_load_holds_up_no_rollback_and_ends_when_it_is_not_wanted(live, policies, loader):
    policies.write(fold=with_canary("v1", "v2", 1))
    wait_for(live, "fold v1 current", "fold v2 canary")
    loader.slices = 10**6
    policies.write(fold=with_canary("v1", "v2", 1), pick="p1")
    wait_until(lambda: wire.metric(live, "pi0_policies_loading"))
    policies.write(fold="v1", pick="p1")
    wait_for(live, "fold v1 current")
    policies.write(fold="v1")
    wait_until(lambda: not wire.metric(live, "pi0_policies_loading"))
    assert loader.started == ["v1", "v2"] and not problems(live)


def test_a_load_that_finds_no_gap_says_so_and_goes_on_when_there_is_one(
    live, policies, monkeypatch, caplog
):
    monkeypatch.setattr(updater, "GAP_SECONDS", 0.01)
    monkeypatch.setattr(updater, "GAP_TRIES", (2, 5))
    monkeypatch.setattr(updater, "RETRY_SECONDS", (0.02, 0.1))
    with wire.open_stream(live.address) as stream:
        assert stream.ask(joining(rate=0.01, deadline_ms=5)).HasField("joined")
        policies.write(fold="v1", pick="p1")
        wait_until(lambda: problems(live))
        assert "needs the device for 20 ms" in problems(live)[0]
        assert "an update is waiting" in caplog.text
    wait_for(live, "fold v1 current", "pick p1 current")


def test_old_streams_expire_while_freeing_waits(serve, policies, loader):
    stopping, may_stop = threading.Event(), threading.Event()
    loader.stop = lambda *_: (stopping.set(), may_stop.wait(60))
    policies.write(fold="v1", pick="p1")
    with serve(policies=policies.path, loader=loader, keep_old_seconds=0.2) as server:
        policies.write(fold="v1")
        assert stopping.wait(60)
        with wire.open_stream(server.address) as stream:
            stream.ask(joining())
            policies.write(fold="v2")
            wait_until(lambda: wire.metric(server, "pi0_streams_expired_total"), 20)
        may_stop.set()


def test_a_fault_in_scheduling_stops_the_server_instead_of_hanging_it(live, case, monkeypatch):
    monkeypatch.setattr(Scheduler, "take", Mock(side_effect=KeyError("a bug")))
    with wire.open_stream(live.address) as stream:
        stream.send(wire.request_for(case))
        wait_until(live.task.done)
    assert isinstance(live.task.exception(), KeyError)


def test_a_canary_that_breaks_the_device_stops_the_start(serve, policies, monkeypatch):
    def start(host, *arguments, start=Host.start, **options):
        if host.weight_bytes():  # with no path to blame, so a restart would not help
            raise DeviceFaultError(Failures(first_error="an ECC error"))
        return start(host, *arguments, **options)

    monkeypatch.setattr(Host, "start", start)
    monkeypatch.setattr(loading, "restart", Mock(side_effect=AssertionError))
    canary = {"checkpoint": "demo", "num_steps": 2, "share": 0.1}
    policies.write(reach={"checkpoint": "demo", "canary": canary})
    with pytest.raises(DeviceLostError, match="an ECC error"), serve(policies=policies.path):
        pass


def test_at_the_start_only_a_canary_may_fail(serve, policies, loader):
    with pytest.raises(SetupError, match="the policy 'pick': there is no model"):
        with serve(policies=policies.write(fold="v1", pick="p1@bad"), loader=loader):
            pass
    with serve(
        policies=policies.write(fold=with_canary("v1", "v2@bad", 1)), loader=loader
    ) as server:
        assert wire.metric(server, "pi0_policies_problems") == 1


def test_the_metrics_series_stop_growing(live, policies, monkeypatch):
    monkeypatch.setattr(catalog, "CONNECT_SECONDS", 0)
    counts = []
    for number in range(2, FREED_CHECKPOINTS + 5):
        policies.write(fold=f"v{number}")
        wait_for(live, f"fold v{number} current")
        counts.append(len(series(live)))
    assert counts[0] < counts[-1] == counts[-3]


def test_old_checkpoints_are_freed_and_a_bad_one_leaves_nothing(serve, policies, editable, case):
    engines = []

    class Watched(CheckpointLoader):
        def start(self, *arguments):
            policy = super().start(*arguments)
            engines.append(weakref.ref(policy.engine))
            return policy

    def fine_tune(change):
        copy = editable()
        with copy.tensors() as tensors:
            change(tensors)
        return {"checkpoint": copy.folder, "tokenizer": reference.TOKENIZER}

    bias = "model.action_out_proj.bias"
    first, *later = (fine_tune(lambda tensors, n=n: tensors[bias].add_(n / 64)) for n in range(3))
    with serve(policies=policies.write(fold=first), loader=Watched("cpu"), access=OPEN) as server:
        one_policy = wire.metric(server, "pi0_weight_bytes")
        for entry in later:
            with wire.open_stream(server.address) as stream:
                stream.ask(joining(rate=1))
                before = wire.actions_of(stream.ask(wire.request_for(case)))
                policies.write(fold=entry)
                wait_until(lambda: len(loaded(server.metrics_url)) == 2)
                assert one_policy < wire.metric(server, "pi0_weight_bytes") < 1.2 * one_policy
                assert (wire.actions_of(stream.ask(wire.request_for(case))) == before).all()
            wait_until(lambda: wire.metric(server, "pi0_weight_bytes") == one_policy)
        policies.write(fold=fine_tune(lambda tensors: tensors[bias].fill_(float("nan"))))
        wait_until(lambda: problems(server))
        assert wire.metric(server, "pi0_weight_bytes") == one_policy
        gc.collect()
        assert [engine() is None for engine in engines] == [True, True, False]
