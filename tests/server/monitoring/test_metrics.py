"""The figures that an operator reads."""

import re
from dataclasses import replace

import numpy as np

from pi0_client import Controller
from pi0_proto import policy_pb2 as pb
from pi0_server.batching.admission import Admission
from pi0_server.batching.capacity import Needs
from testkit import wire
from testkit.modelled import MODELS, modelled_policy
from testkit.server_process import http_get
from testkit.waiting import wait_until


def series(server):
    text = http_get(f"{server.metrics_url}/metrics")[1]
    return set(re.findall(r"^(pi0_.*) \S+$", text, re.MULTILINE))


def test_refusals_are_counted_by_cause_and_add_no_series(held, case):
    before, frame = series(held), case.images["observation.images.cam_high"]
    spoiled = {
        "camera": replace(case, images={'a"} 1\nforged': frame}),
        "frame": replace(case, images={"cam_high": frame[..., :2]}),
        "state": replace(case, state=case.state[:3]),
        "prompt": replace(case, prompt="again " * 99),
        "request": replace(case, expected={"noise": case.noise[:2]}),
    }
    with wire.open_stream(held.address) as stream:
        for cause, bad in spoiled.items():
            assert stream.ask(wire.request_for(bad)).HasField("error")
            assert wire.metric(held, f'pi0_refusals_total{{cause="{cause}"}}') == 1
    assert series(held) == before


def test_far_states_that_are_served_are_counted(serve, make_policy, case):
    policy = make_policy(recipe={"allow_far_state": True})
    with serve(policy) as server, wire.open_stream(server.address) as stream:
        for scale, far in ((1, 0), (57.3, 1)):
            response = stream.ask(wire.request_for(replace(case, state=case.state * scale)))
            assert bool(response.chunk.far_state) == far
            assert wire.metric(server, "pi0_states_out_of_range_total") == far
        assert wire.metric(server, "pi0_engine_busy_seconds_total") > 0


def test_a_fallback_to_a_slower_path_shows(server, serve, policy):
    assert wire.metric(server, "pi0_engine_fallback") == 0
    with serve(replace(policy, fallback="there is no C compiler")) as slower:
        assert wire.metric(slower, "pi0_engine_fallback") == 1


def test_a_robot_reports_its_starved_ticks_and_round_trips(held, case, unpaced):
    with Controller(held.address, hz=2) as robot:
        wait_until(lambda: robot.step(**case.observation) is not None)
        held.engine.gate.clear()
        while robot.statistics.starved_ticks < 7:
            robot.step(**case.observation)
        held.engine.gate.set()
        robot.wait()
        while robot.statistics.requests < 3:
            robot.step(**case.observation)
        wait_until(lambda: wire.metric(held, "pi0_round_trip_seconds_count") == 2)
    assert wire.metric(held, "pi0_robot_starved_ticks_total") == 7
    assert wire.metric(held, "pi0_robot_ticks_total") == 50 + 7


def test_an_absurd_report_spoils_no_metric(held, case):
    request = wire.request_for(case)
    with wire.open_stream(held.address) as stream:
        for milliseconds in (np.nan, np.inf, -1):
            request.report.CopyFrom(
                pb.Report(ticks=2**32 - 1, starved_ticks=5, round_trip_ms=milliseconds)
            )
            wire.actions_of(stream.ask(request))
    for name in (
        "pi0_robot_ticks_total",
        "pi0_robot_starved_ticks_total",
        "pi0_round_trip_seconds_sum",
    ):
        assert wire.metric(held, name) == 0


def test_the_spare_places_are_those_that_admission_then_gives(serve):
    policy = modelled_policy(MODELS["h100"])
    admission, needs, admitted = Admission(), Needs(policy.engine, 2, 0.5, 3, 24), 0
    promised = admission.occupancy(needs, 1024, 0)[1]
    while admission.admit(admitted, needs, 0):
        admitted += 1
        assert admission.occupancy(needs, 1024, 0) == (admitted, promised - admitted)
    with serve(policy) as server, Controller(server.address) as robot:
        robot.wait()
        assert wire.metric(server, "pi0_spare_robots") == admitted - 1 == 23
        assert wire.metric(server, "pi0_robot_load") == 1 / 24
