"""Live updates and canaries, with robots at work."""

import grpc
import pytest

from pi0_proto import policy_pb2 as pb
from testkit import wire
from testkit.modelled import ModelledLoader
from testkit.policies_file import loaded, with_canary
from testkit.waiting import wait_until
from testkit.working_robots import WorkingRobots, demo_fine_tune
from tests.server.catalog.test_updater import joining

# The demo needs the processor, which other tests share, so its robots keep more actions in hand.
PACES = {"modelled": {"hz": 15}, "demo": {"hz": 10, "replan_after": 10}}


@pytest.mark.parametrize("engine", PACES)
def test_adding_replacing_and_removing_a_policy_starves_no_tick(serve, policies, tmp_path, engine):
    first, other, second = (str(demo_fine_tune(tmp_path / f"v{n}", n)) for n in range(3))
    # Its loads take longer than the actions that a robot has in hand last.
    loader = ModelledLoader("h100", slices=100, still=True) if engine == "modelled" else None

    def roles():
        return sorted((name, role) for name, _, role in loaded(server.metrics_url))

    with serve(policies=policies.write(fold=first), loader=loader) as server:
        with WorkingRobots(server.address, **PACES[engine]) as fleet:
            folding = fleet.add("fold", 3)
            fleet.work_until(fleet.all_have_chunks)

            policies.write(fold=first, pick=other)
            picking = fleet.add("pick", 2)
            fleet.work_until(fleet.all_have_chunks)

            policies.write(fold=second)
            expected = [("fold", "current"), ("fold", "old"), ("pick", "old")]
            fleet.work_until(lambda: roles() == expected)
            chunks = {robot: len(robot.latencies) for robot in fleet.robots}
            fleet.work_until(lambda: all(len(r.latencies) > chunks[r] for r in chunks))

            fleet.dismiss(picking)
            for robot in folding:
                robot.reset()
            fleet.work_until(lambda: fleet.all_have_chunks() and roles() == expected[:1])

    assert [r.controller.statistics.starved_ticks for r in folding + picking] == [0] * 5
    (before,), (after,), (picked,) = *folding[0].episodes, *picking[0].episodes
    assert len({before, after, picked}) == 3
    assert [robot.episodes for robot in folding] == [[{before}, {after}]] * 3
    assert [robot.episodes for robot in picking] == [[{picked}]] * 2


@pytest.mark.parametrize("is_canary", [False, True])
def test_a_full_server_takes_a_replacement_between_episodes(serve, policies, is_canary):
    """Its two robots fit on one checkpoint, but not on two. For a canary, nobody waits."""

    loader = ModelledLoader("batching", slices=1, still=True)
    with serve(policies=policies.write(fold="v1"), loader=loader) as server:
        with WorkingRobots(server.address, hz=25) as fleet:
            first, second = fleet.add("fold", 2)
            fleet.work_until(fleet.all_have_chunks)
            policies.write(fold=with_canary("v1", "v2", 1) if is_canary else "v2")
            fleet.work_until(lambda: len(loaded(server.metrics_url)) == 2)
            first.reset()
            fleet.work_until(lambda: wire.metric(server, "pi0_robots_refused_total"))
            if not is_canary:
                fleet.work_until(lambda: "full" in first.controller.statistics.problem)
                assert not wire.metric(server, "pi0_robots_cut_off")
                second.reset()
            fleet.work_until(fleet.all_have_chunks)
    assert first.episodes == [{"v1"}, {"v1" if is_canary else "v2"}]
    assert second.episodes == ([{"v1"}] if is_canary else [{"v1"}, {"v2"}])


def test_a_robot_that_starts_with_no_room_on_its_canary_gets_the_current_one(serve, policies):
    loader = ModelledLoader("batching", still=True)
    with serve(policies=policies.write(fold=with_canary("v1", "v2", 1)), loader=loader) as server:
        with wire.open_stream(server.address) as other, WorkingRobots(server.address, 25) as fleet:
            assert other.ask(joining(rate=1)).joined.fingerprint == "v1"
            (robot,) = fleet.add("fold", 1)
            fleet.work_until(fleet.all_have_chunks, seconds=8)  # before the other's place expires
    assert robot.episodes == [{"v1"}]


def test_a_canary_takes_its_share_of_200_robots_on_both_replicas_between_episodes(
    serve, policies, case
):
    """Bare streams, since 200 Controllers would overload one process. A benchmark has those."""
    names, request = [f"arm-{number}" for number in range(200)], wire.request_for(case)

    def was_told_to_move(stream):
        stream.send(request)
        stream.finish_sending()
        responses = list(stream.responses)
        assert responses[-1].chunk.fingerprint == "v1"
        return any(response.notice == pb.NOTICE_OUTDATED for response in responses)

    policies.write(fold="v1")
    with (
        serve(policies=policies.path, loader=ModelledLoader("zero")) as one,
        serve(policies=policies.path, loader=ModelledLoader("zero")) as other,
        grpc.insecure_channel(one.address) as channel,
    ):
        streams = {name: wire.Stream(channel) for name in names}
        for name, stream in streams.items():
            assert stream.ask(joining(robot=name)).joined.fingerprint == "v1"
        policies.write(fold=with_canary("v1", "v2", 0.1))
        wait_until(lambda: len(loaded(one.metrics_url)) == len(loaded(other.metrics_url)) == 2)
        told = [name for name in names if was_told_to_move(streams[name])]
        assert 14 <= len(told) <= 26
        for replica in (one, other):
            offered = {n: wire.describe(replica.address, robot=n).fingerprint for n in names}
            assert [name for name in names if offered[name] == "v2"] == told
