"""The parts of gRPC, and the limits on connections, that our own client does not exercise."""

import random
import socket
import struct
from concurrent.futures import ThreadPoolExecutor

import grpc
import h2.events
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from hyperframe.frame import GoAwayFrame

from pi0_server.endpoints import budget, grpc_calls, listener
from testkit import reference, wire
from testkit.large_senders import open_streams, send_on_streams
from testkit.waiting import wait_until

LARGE = reference.cases("lerobot_pi0")["resize"]


def large_request():
    padding = b"\xfa\x07\x80\x80\x80\x03" + bytes(3 * 2**21)  # an unknown field
    return wire.request_for(LARGE).SerializeToString() + padding


@pytest.mark.parametrize("compression", grpc.Compression)
def test_large_and_compressed_messages_are_read_up_to_the_limit(server, compression, monkeypatch):
    monkeypatch.setattr(grpc_calls, "MAX_MESSAGE_BYTES", 2**24)
    with wire.open_stream(server.address, compression=compression) as stream:
        for _ in range(2):
            stream.send(large_request())
            assert LARGE.error(wire.actions_of(stream.answer())) < 1e-4
        with pytest.raises(grpc.RpcError, match="larger than the limit"):
            stream.ask(bytes(2**24 + 1))
    wait_until(lambda: not wire.metric(server, "pi0_large_message_bytes"))


def test_stalled_senders_hold_up_no_robot_and_are_ended(held, monkeypatch):
    monkeypatch.setattr(budget, "POOL_BYTES", 2**22)
    held.engine.cost_by_batch = lambda batch: 0.01
    with ThreadPoolExecutor() as threads, wire.open_stream(held.address) as robot:
        stalled = threads.submit(send_on_streams, held.address, large_request(), 4, stop_at=2**22)
        wait_until(lambda: wire.metric(held, "pi0_large_message_bytes") > 2**22)
        assert robot.ask(wire.join(2, 500)).HasField("joined")
        assert LARGE.error(wire.actions_of(robot.ask(large_request()))) < 1e-4
        monkeypatch.setattr(budget, "MESSAGE_SECONDS", 0.1)
        with (
            wire.open_stream(held.address) as other,
            pytest.raises(grpc.RpcError, match="get through"),
        ):
            other.ask(large_request())
        held.task.get_loop().call_soon_threadsafe(held.task.cancel)
        assert stalled.exception()


def test_a_compressed_message_borrows_only_what_it_inflates_to(held, monkeypatch):
    noise = b"\xfa\x07\x80\x80\x40" + random.Random(0).randbytes(2**20)  # an unknown field
    with ThreadPoolExecutor() as threads:
        threads.submit(send_on_streams, held.address, large_request(), 1, stop_at=2**22)
        wait_until(lambda: wire.metric(held, "pi0_large_message_bytes"))
        monkeypatch.setattr(budget, "MESSAGE_SECONDS", 5)
        try:
            with wire.open_stream(held.address, compression=grpc.Compression.Gzip) as stream:
                answer = stream.ask(wire.request_for(LARGE).SerializeToString() + noise)
        finally:
            held.task.get_loop().call_soon_threadsafe(held.task.cancel)
    assert LARGE.error(wire.actions_of(answer)) < 1e-4


def test_a_health_watch_outlasts_idle_connections_and_sees_the_end(held, monkeypatch):
    monkeypatch.setattr(listener, "GUEST_SECONDS", 0.3)
    with grpc.insecure_channel(held.address) as channel, wire.open_stream(held.address) as stream:
        health, statuses = health_pb2_grpc.HealthStub(channel), health_pb2.HealthCheckResponse
        with pytest.raises(grpc.RpcError, match="NOT_FOUND"):
            health.Check(health_pb2.HealthCheckRequest(service="other"))
        watch = health.Watch(health_pb2.HealthCheckRequest(), timeout=60)
        assert next(watch).status == statuses.SERVING
        ports = (
            url.rpartition(":")[2] for url in (held.address, held.metrics_url, held.openpi_url)
        )
        for idle in [socket.create_connection(("127.0.0.1", port), 60) for port in ports]:
            with idle, idle.makefile("rb") as received:
                received.read()  # until the server closes it
        assert stream.ask(wire.request_for(LARGE)).HasField("chunk")
        held.task.get_loop().call_soon_threadsafe(held.task.cancel)
        assert next(watch).status == statuses.NOT_SERVING


def test_a_robot_that_vanishes_without_a_word_loses_its_stream(held, monkeypatch):
    monkeypatch.setattr(grpc_calls, "_PING_SECONDS", 0.1)
    monkeypatch.setattr(grpc_calls, "_SILENT_SECONDS", 1.2)
    with wire.open_stream(held.address) as alive, open_streams(held.address, 1)[1]:
        wait_until(lambda: wire.metric(held, "pi0_streams") == 2)
        wait_until(lambda: wire.metric(held, "pi0_streams") == 1)
        assert alive.ask(wire.request_for(LARGE)).HasField("chunk")


def test_a_client_that_says_it_will_go_away_still_gets_its_answer(server):
    http2, link = open_streams(server.address, 1)
    http2.send_data(1, struct.pack(">?I", False, 0))  # an empty request
    with link:
        link.sendall(GoAwayFrame().serialize() + http2.data_to_send())
        events = []
        while not any(isinstance(event, h2.events.DataReceived) for event in events):
            received = link.recv(2**16)
            assert received
            events = http2.receive_data(received)
