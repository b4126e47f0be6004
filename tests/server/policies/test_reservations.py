"""Robots beside careless clients, over gRPC. test_scheduler.py counts the starved ticks."""

import contextlib
import threading

import grpc
import pytest

from pi0_client import Controller
from pi0_proto import policy_pb2 as pb
from pi0_server.batching import admission, scheduler
from pi0_server.policies import inputs
from testkit import wire
from testkit.waiting import wait_until
from tests.server.endpoints.test_openpi_port import robot_of


@pytest.fixture
def streams(held):
    with grpc.insecure_channel(held.address) as channel, contextlib.ExitStack() as stack:

        def open_one(*join):
            stream = wire.Stream(channel)
            stack.callback(stream.finish_sending)
            assert not join or stream.ask(wire.join(*join)).HasField("joined")
            return stream

        yield open_one


def test_with_no_slack_other_clients_are_told_so(held, streams, case, monkeypatch):
    monkeypatch.setattr(scheduler, "BUSY_SECONDS", 0.1)
    held.engine.cost_by_batch = lambda batch: 0.4 * batch
    robot, other, urgent = streams(2, 500), streams(), wire.request_for(case)
    urgent.deadline_ms = 0
    assert other.ask(urgent).error.code == pb.ERROR_CODE_BUSY
    with robot_of(held) as openpi:
        assert "busy" in openpi.ask({**case.images, "state": case.state, "prompt": case.prompt})
    assert not held.engine.batches
    for _ in range(2 * admission.BURST):  # past its burst too
        assert case.error(wire.actions_of(robot.ask(urgent))) < 1e-4
    assert wire.metric(held, 'pi0_requests_total{outcome="busy"}') == 2
    robot.finish_sending()
    wait_until(lambda: not wire.metric(held, "pi0_robots"))
    assert case.error(wire.actions_of(other.ask(urgent))) < 1e-4


@pytest.mark.parametrize("join", [(2, 0), (2, 1e-3), (1e30, 500)])
def test_a_careless_join_keeps_no_robot_out(held, streams, case, join):
    held.engine.cost_by_batch = lambda batch: 0.01
    assert streams(*join).ask(wire.request_for(case)).HasField("chunk")
    for _ in range(20):
        streams(2, 500)


def test_joins_that_share_an_id_are_not_all_admitted(held, streams):
    held.engine.cost_by_batch = lambda batch: 0.1 * batch
    with pytest.raises(grpc.RpcError, match="it is full"):
        for _ in range(100):
            streams(2, 500, "same")
    assert wire.metric(held, "pi0_robots") == 4 + 3


def test_an_idle_robot_loses_its_place_and_starts_again_by_itself(held, streams, case, monkeypatch):
    monkeypatch.setattr(admission, "UNUSED_SECONDS", -0.8)  # plus two of its periods
    held.engine.cost_by_batch = lambda batch: 0.4 * batch
    with Controller(held.address) as robot:
        robot.wait()
        wait_until(lambda: wire.metric(held, "pi0_spare_robots"))
        monkeypatch.undo()
        other = streams(2, 500)
        assert robot.statistics.moves == 0
        wait_until(
            lambda: robot.step(**case.observation) is None and robot.statistics.refused_joins
        )
        other.finish_sending()
        wait_until(lambda: robot.step(**case.observation) is not None)


@pytest.mark.parametrize("join", [(), (0.1, 10_000)])
def test_large_frames_hold_up_no_robot_with_small_ones(held, streams, case, monkeypatch, join):
    def jpegs(height, width):
        frame = wire.jpeg_frame("", height, width).encoded
        return wire.request_for(case, frame=lambda name, _: pb.Frame(camera=name, encoded=frame))

    small, large = jpegs(224, 224), jpegs(720, 1280)
    decode, decoding, may_finish = inputs._decode, threading.Event(), threading.Event()

    def slow_if_large(data, what):
        if data == large.frames[0].encoded:
            decoding.set()
            assert may_finish.wait(60)
        return decode(data, what)

    monkeypatch.setattr(inputs, "_decode", slow_if_large)
    held.engine.cost_by_batch = lambda batch: 0.01
    robot, others = streams(2, 500), [streams(*join) for _ in range(12)]
    for other in others:
        other.send(large)
    assert decoding.wait(60)
    for _ in range(3):
        assert robot.ask(small).HasField("chunk")
    may_finish.set()
    assert all(other.answer().HasField("chunk") for other in others)


def test_beside_robots_other_streams_take_turns_at_being_read(held, streams):
    pipeline = held._service.available_pipeline()
    held.engine.cost_by_batch = lambda batch: 0.01
    assert max(pipeline.pause_before_reading(stream) for stream in range(5000)) == 0
    streams(2, 500)
    assert max(pipeline.pause_before_reading(stream) for stream in range(5000)) > 5
    assert pipeline.pause_before_reading(*pipeline.joined) == 0
