"""No caller takes all the memory or the descriptors of a server in its own process."""

import contextlib
import resource
import socket
from pathlib import Path

import grpc
import numpy as np
import pytest
from websockets.sync.client import connect

from pi0_proto import policy_pb2 as pb
from testkit import modelled, wire
from testkit.large_senders import send_on_streams
from testkit.server_process import ServerProcess, http_get
from testkit.waiting import wait_until
from tests.server.endpoints.test_openpi_port import Robot, pack

TOKEN, OTHER, MIB = "0123456789abcdef", "fedcba9876543210", 2**20


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    (tokens := tmp_path_factory.mktemp("access") / "tokens").write_text(f"{TOKEN}\n{OTHER}\n")
    flags = "--token-file", tokens, "--openpi-port", 0
    with ServerProcess(*flags, command=modelled.command("zero")) as running:
        running.tokens = tokens
        running.openpi_url = running.wait_for(r"ws://\S+")[0]
        yield running


def request_of(side):
    frame = wire.raw_frame("cam_high", np.zeros((side, side, 3), np.uint8))
    return pb.InferRequest(frames=[frame], state=[0] * 14, prompt="go").SerializeToString()


def gets_a_chunk(server):
    with wire.open_stream(server.address, TOKEN) as stream:
        return stream.ask(request_of(224)).HasField("chunk")


def mebibytes(server, field="VmRSS"):
    return server.status(field) / 1024


def descriptors(server):
    return {int(each.name) for each in Path(f"/proc/{server.process.pid}/fd").iterdir()}


@contextlib.contextmanager
def limited(server, kind, limit):
    usual = resource.prlimit(server.process.pid, kind)
    resource.prlimit(server.process.pid, kind, (limit, usual[1]))
    yield
    resource.prlimit(server.process.pid, kind, usual)


def test_callers_with_no_token_cost_little_memory(server):
    before, message = mebibytes(server, "VmHWM"), bytes(100 * MIB)
    for path, status in (
        ("pi0.v1.PolicyService/Describe", "UNAUTHENTICATED"),
        ("pi0.v1.PolicyService/Infer", "UNAUTHENTICATED"),
        ("grpc.health.v1.Health/Check", "RESOURCE_EXHAUSTED"),
        ("grpc.health.v1.Health/Watch", "RESOURCE_EXHAUSTED"),
        ("grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo", "RESOURCE_EXHAUSTED"),
        ("no.Such/Method", "UNIMPLEMENTED"),
    ):
        with grpc.insecure_channel(server.address) as channel:
            for _ in range(2):
                with pytest.raises(grpc.RpcError, match=status):
                    next(channel.unary_stream(f"/{path}")(message, timeout=60))
    with grpc.insecure_channel(server.address) as channel:
        watch, watches = channel.unary_stream("/grpc.health.v1.Health/Watch"), []
        with pytest.raises(grpc.RpcError, match="too many calls"):
            for _ in range(100):
                watches.append(watch(b"", timeout=60))
                next(watches[-1])
    assert mebibytes(server, "VmHWM") < before + 16


def test_idle_streams_keep_no_message(server):
    before, frame = mebibytes(server), np.zeros((4096, 4096, 3), np.uint8)
    served = request_of(4096), pack({"cam_high": frame, "state": [0] * 14, "prompt": "go"})
    refused = served[0] + pb.InferRequest(state=[0]).SerializeToString(), pack({"a": frame})
    with contextlib.ExitStack() as stack:
        for (request, message), is_served in [(served, True), (refused, False)] * 3:
            stream = stack.enter_context(wire.open_stream(server.address, TOKEN))
            assert stream.ask(request).HasField("chunk") == is_served
            headers = {"Authorization": f"Bearer {TOKEN}"}
            robot = Robot(
                stack.enter_context(connect(server.openpi_url, additional_headers=headers))
            )
            assert isinstance(robot.ask(message), np.ndarray) == is_served
        assert mebibytes(server) < before + 100  # they sent 576, and malloc keeps up to 64
        assert wire.metric(server, "pi0_large_message_bytes") == 0


def test_every_stream_sends_a_large_message_under_a_cap_on_memory(server):
    wait_until(lambda: not wire.metric(server, "pi0_streams"))
    with limited(server, resource.RLIMIT_DATA, int(mebibytes(server, "VmData") + 1024) * MIB):
        endings = send_on_streams(server.address, request_of(840), 1030, TOKEN)  # 2 GiB
    assert endings == {"answered": 1024, "it has 1024 streams": 6}
    assert not wire.metric(server, 'pi0_requests_total{outcome="inference_failed"}')
    wait_until(lambda: not wire.metric(server, "pi0_streams"))
    assert gets_a_chunk(server)


@pytest.mark.parametrize("port", ["address", "http", "openpi_url"])
def test_slow_connections_keep_no_robot_or_probe_out(server, port):
    address = "127.0.0.1", getattr(server, port).rpartition(":")[2]
    with contextlib.ExitStack() as stack:
        wait_until(lambda: len(descriptors(server)) < 50)
        stack.enter_context(limited(server, resource.RLIMIT_NOFILE, 400))
        for _ in range(600):
            stack.enter_context(socket.create_connection(address, 60)).sendall(b"P")
        assert gets_a_chunk(server)
        for url in (server.http, server.openpi_url.replace("ws", "http")):
            assert http_get(f"{url}/healthz")[0] == 200
        assert len(descriptors(server)) < 256 + 50


def test_a_revocation_needs_no_free_descriptor(server):
    with wire.open_stream(server.address, OTHER) as stream, contextlib.ExitStack() as stack:
        assert stream.ask(request_of(224)).HasField("chunk")
        stack.enter_context(limited(server, resource.RLIMIT_NOFILE, 64))
        for _ in range(100):
            stack.enter_context(socket.create_connection(server.address.split(":"), 60))
        wait_until(lambda: descriptors(server) >= set(range(64)))
        server.tokens.with_suffix(".new").write_text(TOKEN)
        server.tokens.with_suffix(".new").replace(server.tokens)
        stream.responses.add_callback(stream.finish_sending)
        wait_until(stream.responses.done, seconds=8)  # before the idle connections time out
        assert stream.responses.code() == grpc.StatusCode.UNAUTHENTICATED
    assert gets_a_chunk(server)
