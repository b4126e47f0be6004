"""One Infer stream to one server."""

import itertools
import queue
import threading
from concurrent.futures import Future

import grpc

from pi0_client.errors import InvalidObservation, PolicyError, ServerUnavailable
from pi0_client.replies import Chunk, read_chunk, read_description
from pi0_proto import policy_pb2 as pb
from pi0_proto.policy_pb2_grpc import PolicyServiceStub

_CHANNEL_OPTIONS = (
    # A socket of its own: no queueing behind another robot's frames, and no inherited back-off.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
)


class Connection:
    """Open from construction until it is closed or breaks; it never reconnects. Thread-safe."""

    def __init__(self, address: str, timeout: float) -> None:
        self.address = address
        self._channel = grpc.insecure_channel(address, _CHANNEL_OPTIONS)
        stub = PolicyServiceStub(self._channel)
        try:
            self.description = read_description(
                stub.Describe(pb.DescribeRequest(), timeout=timeout)
            )
        except grpc.RpcError as error:
            self._channel.close()
            raise self._failure(error) from None
        self._lock = threading.Lock()
        self._ids = itertools.count(1)
        self._waiting: dict[int, Future[Chunk]] = {}
        self.broken: PolicyError | None = None
        self._outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        # The stub would serialise each request again, after `send` has, to learn its size.
        infer: grpc.StreamStreamMultiCallable[bytes, pb.InferResponse] = (
            self._channel.stream_stream(
                "/pi0.v1.PolicyService/Infer", None, pb.InferResponse.FromString
            )
        )
        self._responses = infer(iter(self._outbox.get, None))
        threading.Thread(target=self._receive, name="pi0-receive", daemon=True).start()

    def send(self, request: pb.InferRequest) -> Future[Chunk]:
        request.request_id = next(self._ids)
        message = request.SerializeToString()
        if len(message) > (limit := self.description.max_message_bytes):
            raise InvalidObservation(f"the request has {len(message)} bytes; the limit is {limit}")
        reply: Future[Chunk] = Future()
        with self._lock:
            if self.broken:
                raise self.broken
            self._waiting[request.request_id] = reply
            self._outbox.put(message)
        return reply

    def close(self, reason: PolicyError | None = None) -> None:
        with self._lock:
            if self.broken:
                return
            self.broken = reason or PolicyError("the client is closed")
            waiting, self._waiting = self._waiting, {}
        self._outbox.put(None)
        self._responses.cancel()
        self._channel.close()
        for reply in waiting.values():
            reply.set_exception(self.broken)

    def _receive(self) -> None:
        reason: PolicyError = ServerUnavailable(f"{self.address} ended the stream")
        try:
            for response in self._responses:
                # Behind a proxy, Describe and Infer can reach different servers.
                if response.HasField("chunk") and (
                    response.chunk.fingerprint != self.description.fingerprint
                ):
                    reason = ServerUnavailable(f"{self.address} changed its checkpoint")
                    break
                self._deliver(response)
        except grpc.RpcError as error:
            reason = self._failure(error)
        finally:
            self.close(reason)

    def _deliver(self, response: pb.InferResponse) -> None:
        with self._lock:
            reply = self._waiting.pop(response.request_id, None)
        if reply is not None:
            try:
                reply.set_result(read_chunk(response, self.description))
            except PolicyError as error:
                reply.set_exception(error)

    def _failure(self, error: grpc.RpcError) -> PolicyError:
        if error.code() == grpc.StatusCode.UNIMPLEMENTED:
            return PolicyError(f"{self.address} is a gRPC server, but not pi0-serve")
        return ServerUnavailable(f"{self.address} is unavailable: {error.details()}")
