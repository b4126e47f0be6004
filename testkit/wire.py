"""A client that knows only the .proto, as one in another language would."""

import contextlib
import io
import queue
import re

import grpc
import numpy as np
from PIL import Image

from pi0_proto import policy_pb2 as pb
from pi0_proto.policy_pb2_grpc import PolicyServiceStub
from testkit.server_process import http_get


def raw_frame(camera, pixels):
    raw = pb.RawImage(height=len(pixels), width=pixels.shape[1], rgb=pixels.tobytes())
    return pb.Frame(camera=camera, raw=raw)


def jpeg_frame(camera, height, width):
    file = io.BytesIO()
    Image.radial_gradient("L").resize((width, height)).convert("RGB").save(file, "JPEG")
    return pb.Frame(camera=camera, encoded=file.getvalue())


def request_for(case, request_id=1, frame=raw_frame):
    request = pb.InferRequest(
        request_id=request_id,
        frames=[frame(camera, pixels) for camera, pixels in case.images.items()],
        state=case.state.tolist(),
        prompt=case.prompt,
    )
    if case.noise is not None:
        request.noise.rows, request.noise.columns = case.noise.shape
        request.noise.values.extend(case.noise.ravel().tolist())
    return request


def actions_of(response):
    assert response.WhichOneof("outcome") == "chunk", response
    matrix = response.chunk.actions
    return np.array(matrix.values, np.float32).reshape(matrix.rows, matrix.columns)


def bearer(token):
    return token and [("authorization", f"Bearer {token}")]


def join(rate, deadline_ms, robot_id=""):
    return pb.InferRequest(
        join=pb.Join(requests_per_second=rate, deadline_ms=deadline_ms, robot_id=robot_id)
    )


def describe(address, **choice):
    with grpc.insecure_channel(address) as channel:
        return PolicyServiceStub(channel).Describe(
            pb.DescribeRequest(choice=pb.Choice(**choice)), 60
        )


class Stream:
    def __init__(self, channel, token=None, **options):
        self._outbox = queue.SimpleQueue()
        infer = channel.stream_stream(
            "/pi0.v1.PolicyService/Infer", response_deserializer=pb.InferResponse.FromString
        )
        self.responses = infer(iter(self._outbox.get, None), 120, bearer(token), **options)

    def send(self, request):
        self._outbox.put(request if isinstance(request, bytes) else request.SerializeToString())

    def finish_sending(self):
        self._outbox.put(None)

    def ask(self, request):
        self.send(request)
        return self.answer()

    def answer(self):
        return next(response for response in self.responses if not response.notice)


@contextlib.contextmanager
def open_stream(address, token=None, **options):
    with grpc.insecure_channel(address) as channel:
        stream = Stream(channel, token, **options)
        try:
            yield stream
        finally:
            stream.finish_sending()


def metric(server, name):
    text = http_get(f"{server.metrics_url}/metrics")[1]
    return float(re.search(rf"^{re.escape(name)} (\S+)$", text, re.MULTILINE)[1])
