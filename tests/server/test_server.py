"""The server, as a client that knows only the .proto sees it."""

import asyncio
import dataclasses
import io
import pickle
import struct
import threading
import zlib

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from pi0_client import InferenceFailed, PolicyClient, ServerUnavailable
from pi0_proto import policy_pb2 as pb
from testkit import reference
from testkit.server_process import http_get
from testkit.waiting import wait_until
from testkit.wire import Stream, actions_of, metric, open_stream, raw_frame, request_for

INVALID, FAILED = pb.ERROR_CODE_INVALID_OBSERVATION, pb.ERROR_CODE_INFERENCE_FAILED


def encoded(pixels, kind="PNG", **options):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, kind, **options)
    return file.getvalue()


def png_claiming(side):
    png = encoded(np.zeros((1, 1, 3), np.uint8))
    header = b"IHDR" + struct.pack(">II", side, side) + png[24:29]
    return png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]


def grpc_health(address):
    with grpc.insecure_channel(address) as channel:
        reply = health_pb2_grpc.HealthStub(channel).Check(
            health_pb2.HealthCheckRequest(), timeout=30
        )
    return health_pb2.HealthCheckResponse.ServingStatus.Name(reply.status)


def probes(server):
    return [http_get(server.metrics_url + path)[0] for path in ("/healthz", "/readyz")]


def test_encoded_frames_of_any_size(server):
    case = reference.cases("lerobot_pi0")["resize"]
    with open_stream(server.address) as stream:
        for options, tolerance in (({}, 1e-4), ({"kind": "JPEG", "quality": 95}, 2e-2)):

            def frame(camera, pixels, options=options):
                return pb.Frame(camera=camera, encoded=encoded(pixels, **options))

            assert case.error(actions_of(stream.ask(request_for(case, frame=frame)))) < tolerance


def first_frame(**fields):
    def spoil(request):
        request.frames[0].CopyFrom(pb.Frame(**{"camera": request.frames[0].camera} | fields))

    return spoil


def raw(height, width, size=None):
    rgb = bytes(height * width * 3 if size is None else size)
    return pb.RawImage(height=height, width=width, rgb=rgb)


GREY = np.full((64, 64, 3), 99, np.uint8)
BAD_REQUESTS = {
    "not finite at index 3": lambda r: r.state.__setitem__(3, np.nan),
    "not finite at index 5": lambda r: r.state.__setitem__(5, np.inf),  # a constant dimension
    "past 1e+12": lambda r: r.state.__setitem__(0, 1e30),
    "13 values, expected 14": lambda r: r.state.pop(),
    "15 values, expected 14": lambda r: r.state.append(0),
    "no camera image": lambda r: r.ClearField("frames"),
    "unknown camera 'top'": first_frame(camera="top", raw=raw(8, 8)),
    "sent twice": first_frame(camera="cam_left_wrist", raw=raw(8, 8)),
    "missing now": lambda r: r.frames.pop(),
    "has no image": first_frame(),
    "has 10 bytes": first_frame(raw=raw(224, 224, size=10)),
    "is 0x5": first_frame(raw=raw(0, 5)),
    "is 5000x5000": first_frame(encoded=png_claiming(5000)),
    "past the limit": first_frame(encoded=png_claiming(100_000)),
    "too narrow": first_frame(raw=raw(1, 300)),
    "marked as resized": first_frame(raw=raw(480, 640), resized=True),
    "not a whole JPEG or PNG": first_frame(encoded=encoded(GREY, "JPEG")[:-30]),
    "whole JPEG": first_frame(encoded=encoded(GREY, "TIFF")),
    "16-bit": first_frame(encoded=encoded(np.zeros((8, 8), np.uint16))),
    "tokens; the limit is 48": lambda r: setattr(r, "prompt", "fold the towel " * 40),
    "bytes; the limit is 16384": lambda r: setattr(r, "prompt", "a" * 20_000),
    "1599 values for 50 rows": lambda r: r.noise.values.pop(),
    "expected (50, 32)": lambda r: r.noise.MergeFrom(pb.Matrix(rows=32, columns=50)),
    "at most 50 rows of 14": lambda r: r.leftover.actions.MergeFrom(
        pb.Matrix(rows=1, columns=2, values=[0, 0])
    ),
    "leftover is not finite": lambda r: r.leftover.actions.MergeFrom(
        pb.Matrix(rows=1, columns=14, values=[np.nan] * 14)
    ),
    "deadline_ms must be": lambda r: setattr(r, "deadline_ms", np.nan),
    "must be finite": lambda r: setattr(r.join, "requests_per_second", -1),
    "noise is not finite": lambda r: r.noise.values.__setitem__(0, np.nan),
}


@pytest.mark.parametrize("cause", BAD_REQUESTS)
def test_a_bad_request_is_refused_and_the_stream_lives(server, case, cause):
    bad = request_for(case, request_id=7)
    BAD_REQUESTS[cause](bad)
    with open_stream(server.address) as stream:
        before = actions_of(stream.ask(request_for(case)))
        response = stream.ask(bad)
        assert (response.request_id, response.error.code) == (7, INVALID)
        assert cause in response.error.message
        np.testing.assert_array_equal(actions_of(stream.ask(request_for(case))), before)


def test_a_pickle_is_only_bytes(server, case, tmp_path):
    class Marker:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    in_a_frame = request_for(case)
    first_frame(encoded=pickle.dumps(Marker()))(in_a_frame)
    with open_stream(server.address) as stream:
        assert stream.ask(pickle.dumps(Marker())).error.code == INVALID
        assert stream.ask(in_a_frame).error.code == INVALID
        assert case.error(actions_of(stream.ask(request_for(case)))) < 1e-4
    assert not (tmp_path / "ran").exists()


@settings(max_examples=60)
@given(st.lists(st.tuples(st.integers(0, 300), st.integers(0, 255)), min_size=1, max_size=4))
def test_damaged_bytes_get_a_chunk_or_a_refusal(server, case, edits):
    frames = [
        raw_frame("cam_high", GREY[:2, :2]),
        pb.Frame(camera="cam_left_wrist", encoded=encoded(GREY)),
    ]
    request = pb.InferRequest(frames=frames, state=case.state.tolist(), prompt="fold", seed=1)
    message = bytearray(request.SerializeToString())
    for position, value in edits:
        message[position % len(message)] = value
    with open_stream(server.address) as stream:
        response = stream.ask(bytes(message))
    assert response.error.code == INVALID or np.isfinite(actions_of(response)).all()


def test_a_client_that_stops_sending_still_gets_its_answer(server, case):
    with open_stream(server.address) as stream:
        stream.send(request_for(case))
        stream.finish_sending()
        (response,) = stream.responses
    assert case.error(actions_of(response)) < 1e-4


def test_the_server_answers_while_the_engine_is_busy(held, case):
    held.engine.gate.clear()
    with open_stream(held.address) as first, open_stream(held.address) as second:
        first.send(request_for(case))
        wait_until(lambda: held.engine.batches)
        assert (probes(held), grpc_health(held.address)) == ([200, 200], "SERVING")
        with PolicyClient(held.address) as client:
            assert client.describe().horizon == 50
        assert second.ask(pb.InferRequest()).error.code == INVALID
        held.engine.gate.set()
        assert case.error(actions_of(next(first.responses))) < 1e-4


def queue_behind(stream, request):
    """The refusal that follows it shows that `request` has reached the queue."""
    stream.send(request)
    assert stream.ask(pb.InferRequest()).HasField("error")


def test_robots_share_a_batch_and_each_gets_its_own_chunk(held):
    cases = reference.cases("lerobot_pi0")
    a, b, c = (cases[name] for name in ("all_cameras", "resize", "missing_camera"))
    held.engine.cost_by_batch = lambda batch: 1.0
    held.engine.gate.clear()
    with (
        open_stream(held.address) as x,
        open_stream(held.address) as y,
        open_stream(held.address) as z,
    ):
        x.send(request_for(a))
        wait_until(lambda: held.engine.batches)
        queue_behind(y, request_for(b))
        queue_behind(z, request_for(c))
        with open_stream(held.address) as vanishing:
            queue_behind(vanishing, request_for(a))
            vanishing.responses.cancel()
        wait_until(lambda: metric(held, "pi0_streams") == 3)
        held.engine.gate.set()
        for stream, case in ((x, a), (y, b), (z, c)):
            assert case.error(actions_of(next(stream.responses))) < 1e-4
    assert held.engine.batches == [1, 2]


def test_a_newer_request_supersedes_a_queued_one(held, case):
    held.engine.gate.clear()
    with open_stream(held.address) as stream:
        stream.send(request_for(case, 1))
        wait_until(lambda: held.engine.batches)
        stream.send(request_for(case, 2))
        response = stream.ask(request_for(case, 3))
        assert (response.request_id, response.WhichOneof("outcome")) == (2, "superseded")
        held.engine.gate.set()
        assert [next(stream.responses).request_id for _ in range(2)] == [1, 3]


def test_the_earliest_deadline_runs_first_and_a_miss_is_counted(held, case):
    relaxed, urgent = request_for(case), request_for(case)
    relaxed.deadline_ms, urgent.deadline_ms = 600_000, 0
    held.engine.cost_by_batch = float
    held.engine.gate.clear()
    with open_stream(held.address) as x, open_stream(held.address) as y:
        x.send(request_for(case))
        wait_until(lambda: held.engine.batches)
        queue_behind(x, relaxed)
        queue_behind(y, urgent)
        held.engine.gate.set()
        _, later = next(x.responses), next(x.responses).chunk.timings
        sooner = next(y.responses).chunk.timings
    assert later.queue_ms > sooner.queue_ms + sooner.denoise_ms
    assert metric(held, "pi0_deadlines_missed_total") == 1


def test_a_client_that_never_reads_holds_up_nobody(held, case):
    refused = pb.InferRequest(frames=[pb.Frame(camera="x" * 80)] * 12)
    counter = 'pi0_requests_total{outcome="invalid_observation"}'
    small_window = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)]
    with grpc.insecure_channel(held.address, small_window) as channel:
        deaf = Stream(channel)
        for _ in range(3000):
            deaf.send(refused)
        wait_until(lambda: metric(held, "pi0_streams"))
        with open_stream(held.address) as stream:
            for _ in range(10):
                assert case.error(actions_of(stream.ask(request_for(case)))) < 1e-4
        assert metric(held, counter) < 500
        deaf.finish_sending()


def test_draining_finishes_a_plain_streams_request_and_takes_no_new_stream(held, case):
    held.engine.gate.clear()
    with open_stream(held.address) as stream:
        stream.send(request_for(case))
        wait_until(lambda: held.engine.batches)
        drained = asyncio.run_coroutine_threadsafe(held.drain(60), held.task.get_loop())
        wait_until(lambda: probes(held) == [200, 503])
        with pytest.raises(ServerUnavailable, match="shutting down"):
            PolicyClient(held.address).describe(timeout=1)
        held.engine.gate.set()
        assert case.error(actions_of(next(stream.responses))) < 1e-4
        with pytest.raises(grpc.RpcError, match="shutting down"):
            next(stream.responses)
    drained.result(30)


def test_an_engine_error_is_typed_and_the_stream_lives(held, case):
    held.engine.failures.append(RuntimeError("in /secret/path"))
    with open_stream(held.address) as stream:
        error = stream.ask(request_for(case)).error
        assert error.code == FAILED and "secret" not in error.message
        assert case.error(actions_of(stream.ask(request_for(case)))) < 1e-4
    wait_until(lambda: metric(held, 'pi0_requests_total{outcome="chunk"}') == 1)
    assert metric(held, 'pi0_requests_total{outcome="inference_failed"}') == 1
    assert metric(held, 'pi0_stage_seconds_count{stage="denoise"}') == 1


def test_actions_that_are_not_finite_are_an_error(serve, make_policy, case):
    huge = {"mean": [3e38] * 14, "std": [3e38] * 14}
    with (
        serve(make_policy(recipe={"action_statistics": huge})) as server,
        PolicyClient(server.address) as client,
        pytest.raises(InferenceFailed, match="not finite"),
    ):
        client.infer(**case.observation, noise=case.noise)


def test_a_dead_device_ends_the_server(held, case):
    held.engine.failures.append(RuntimeError("CUDA error"))
    held.engine.device_is_dead = True
    with open_stream(held.address) as stream:
        assert stream.ask(request_for(case)).error.code == FAILED
    wait_until(held.task.done)
    assert "illegal memory access" in str(held.task.exception())


def test_it_is_alive_but_not_ready_while_loading(serve, policy, case):
    loaded = threading.Event()
    with (
        serve(lambda: loaded.wait(60) and policy) as server,
        PolicyClient(server.address) as client,
    ):
        assert (probes(server), grpc_health(server.address)) == ([200, 503], "NOT_SERVING")
        with pytest.raises(ServerUnavailable, match="still loading"):
            client.describe(timeout=1)
        threading.Timer(0.3, loaded.set).start()
        assert case.error(client.infer(**case.observation, noise=case.noise).actions) < 1e-4
        assert (probes(server), grpc_health(server.address)) == ([200, 200], "SERVING")


def test_reflection_gives_the_schema(server):
    with grpc.insecure_channel(server.address) as channel:
        database = ProtoReflectionDescriptorDatabase(channel)
        assert {"pi0.v1.PolicyService", "grpc.health.v1.Health"} <= set(database.get_services())
        service, _ = database.FindFileContainingSymbol("pi0.v1.PolicyService").service
    assert [method.name for method in service.method] == ["Describe", "Infer"]


def test_every_metric_name_has_the_prefix(server):
    lines = http_get(f"{server.metrics_url}/metrics")[1].splitlines()
    assert lines and all(line.startswith(("#", "pi0_")) for line in lines)


def test_raw_units_show_in_describe(serve, policy, make_policy):
    raw_units = make_policy(recipe={"raw_units": True}).transforms
    with serve(dataclasses.replace(policy, transforms=raw_units)) as server:
        with PolicyClient(server.address) as client:
            assert client.describe().raw_units
