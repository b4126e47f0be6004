"""One Infer stream to one checkpoint of one server."""

import itertools
import math
import queue
import threading
import time
from collections import deque
from collections.abc import Generator, Iterable
from concurrent.futures import Future
from concurrent.futures import TimeoutError as FutureTimeout
from functools import partial
from typing import NamedTuple, TypeAlias

import grpc

from pi0_client.credentials import Credentials
from pi0_client.errors import (
    InvalidObservation,
    PolicyError,
    PolicyTimeout,
    ServerFull,
    ServerUnavailable,
    Unauthorized,
    UnknownPolicy,
)
from pi0_client.link.channel import explain, open_channel
from pi0_client.wire.replies import read_description
from pi0_proto import policy_pb2 as pb
from pi0_proto.policy_pb2_grpc import PolicyServiceStub

CONNECT_SECONDS = 2.0  # for one of several replicas, before it counts as down
_INFER = "/pi0.v1.PolicyService/Infer"
_MOST_SIDE_BY_SIDE = 32  # enough to fill the next batch while one runs
_GOODBYE_SECONDS = 0.5


class Heard(NamedTuple):
    connection: "Connection"
    response: pb.InferResponse
    at: float


class Broke(NamedTuple):
    connection: "Connection"
    reason: PolicyError


Events: TypeAlias = "queue.SimpleQueue[object]"


class Connection:
    """Open from construction until it is closed or breaks; it never reconnects. Thread-safe.

    `wanted` is the policy, the robot's name, and the checkpoint that it would like to keep. The
    stream is for the one in `description`. What the server says, and the end of the stream, go to
    `events` as `Heard` and `Broke`.
    """

    def __init__(
        self,
        address: str,
        credentials: Credentials,
        timeout: float,
        wanted: pb.Choice,
        name: str | None = None,
        events: "Events | None" = None,
    ) -> None:
        self.address = address
        self.broken: PolicyError | None = None
        self.is_draining = self.is_outdated = self.takes_status = self.takes_episodes = False
        self.latest_order: pb.Order | None = None
        self._events = events
        self._round_trip_ms, metadata = 0.0, credentials.metadata()
        self._metadata, self._uses_tls = metadata, credentials.uses_tls
        self._open_channel = partial(open_channel, address, name, credentials)
        self._channel = self._open_channel()
        self.quickest_round_trip = math.inf  # less the server's own time
        try:
            self.description = read_description(self._describe(wanted, timeout))
            self._check_name(wanted.policy)
        except PolicyError:
            self._channel.close()
            raise
        self._choice = pb.Choice(
            policy=self.description.policy_name,
            robot=wanted.robot,
            fingerprint=self.description.fingerprint,
        )
        self._lock = threading.Lock()
        self._has_sent = False
        self._ids = itertools.count(1)
        self._waiting: dict[int, tuple[Future[pb.InferResponse] | None, float]] = {}
        self._outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        # The stub would serialise each request again, after `post` has, to learn its size.
        infer: grpc.StreamStreamMultiCallable[bytes, pb.InferResponse] = (
            self._channel.stream_stream(_INFER, None, self._deliver)
        )
        self._responses = infer(iter(self._outbox.get, None), metadata=metadata)
        self._receiver = threading.Thread(target=self._receive, name="pi0-receive", daemon=True)
        self._receiver.start()

    def count_robots(self, timeout: float) -> int:
        """How many have joined now. It also measures `quickest_round_trip` again."""
        return self._describe(self._choice, timeout).robots

    def ask(self, request: pb.InferRequest, timeout: float) -> pb.InferResponse:
        try:
            return self.send(request).result(timeout)
        except FutureTimeout:
            raise self._too_slow() from None

    def ask_many(
        self, requests: Iterable[pb.InferRequest], timeout: float
    ) -> Generator[pb.InferResponse, None, None]:
        """A server keeps a replaced checkpoint only for a stream that has used it. So the very
        first request goes on this stream, and all others beside it."""
        requests = iter(requests)
        if not self._has_sent and (first := next(requests, None)) is not None:
            yield self.ask(first, timeout)
        yield from self.send_side_by_side(requests, timeout)

    def send(self, request: pb.InferRequest) -> Future[pb.InferResponse]:
        reply: Future[pb.InferResponse] = Future()
        self.post(request, reply)
        return reply

    def post(self, request: pb.InferRequest, reply: Future[pb.InferResponse] | None = None) -> int:
        """Give the request its id, and queue it. Return its size in bytes."""
        request.request_id = next(self._ids)
        if request.frames:
            request.report.round_trip_ms, self._round_trip_ms = self._round_trip_ms, 0.0
        message = self._serialize(request)
        with self._lock:
            if self.broken:
                raise self.broken
            self._waiting[request.request_id] = reply, time.monotonic()
            self._outbox.put(message)
            self._has_sent = True
        return len(message)

    def send_apart(self, request: pb.InferRequest, timeout: float) -> pb.InferResponse:
        """To the same server, though the stream has ended. It waits for the link to come back."""
        with self._open_channel() as channel:
            try:
                return _single_infer(channel)(
                    request.SerializeToString(), timeout, self._metadata, wait_for_ready=True
                )
            except grpc.RpcError as error:
                raise self._failure(error) from None

    def tell(self, status: pb.Status) -> None:
        if self.takes_status and not self.broken:
            self._outbox.put(pb.InferRequest(status=status).SerializeToString())

    def leave(self) -> None:
        """Close, but first tell the server that this robot is not cut off. It blocks briefly."""
        if self.takes_status:
            self.tell(pb.Status(leaving=True))
            self._receiver.join(_GOODBYE_SECONDS)
        self.close()

    def send_side_by_side(
        self, requests: Iterable[pb.InferRequest], timeout: float
    ) -> Generator[pb.InferResponse, None, None]:
        """The responses in order, each within `timeout` of the last.

        On one stream they would supersede each other, so each gets a short stream of its own. To
        gRPC that is a unary call, and all of those share one thread.
        """
        infer = _single_infer(self._channel)
        calls: deque[grpc.Future[pb.InferResponse]] = deque()
        try:
            for request in requests:
                message = self._serialize(request)
                with self._lock:
                    if self.broken:
                        raise self.broken
                    calls.append(infer.future(message, metadata=self._metadata))
                if len(calls) == _MOST_SIDE_BY_SIDE:
                    yield self._await_first(calls, timeout)
            while calls:
                yield self._await_first(calls, timeout)
        finally:
            for call in calls:
                call.cancel()

    def close(self, reason: PolicyError | None = None) -> None:
        with self._lock:
            if self.broken:
                return
            self.broken = reason or PolicyError("the client is closed")
            waiting, self._waiting = self._waiting, {}
        if self._events:
            self._events.put(Broke(self, self.broken))
        self._outbox.put(None)
        self._responses.cancel()
        self._channel.close()
        for reply, _ in waiting.values():
            if reply:
                reply.set_exception(self.broken)

    def _describe(self, wanted: pb.Choice, timeout: float) -> pb.DescribeResponse:
        started, stub = time.monotonic(), PolicyServiceStub(self._channel)
        try:
            described = stub.Describe(pb.DescribeRequest(choice=wanted), timeout, self._metadata)
        except grpc.RpcError as error:
            # Only here: a stream that loses its token may yet get in again with a new one.
            if error.code() == grpc.StatusCode.UNAUTHENTICATED:
                refusal = f"{self.address} refused this robot: {error.details()}"
                raise Unauthorized(refusal) from None
            raise self._failure(error) from None
        self.quickest_round_trip = min(self.quickest_round_trip, time.monotonic() - started)
        return described

    def _check_name(self, wanted: str) -> None:
        """A server from before policies had names ignores the one that it is asked for."""
        if wanted and wanted != self.description.policy_name:
            raise UnknownPolicy(
                f"{self.address} is too old to tell whether it serves the policy {wanted!r}; "
                "upgrade it, and give it that name"
            )

    def _receive(self) -> None:
        reason: PolicyError = ServerUnavailable(f"{self.address} ended the stream")
        try:
            for response in self._responses:
                if changed := self._changed_checkpoint(response):
                    reason = changed
                    break
        except grpc.RpcError as error:
            reason = self._failure(error)
        finally:
            self.close(reason)

    def _deliver(self, message: bytes) -> pb.InferResponse:
        """gRPC calls this to parse a response, on the thread that read it. So a response goes
        straight to whoever waits for it, and `_receive` only asks for the next."""
        response, now = pb.InferResponse.FromString(message), time.monotonic()
        if self._changed_checkpoint(response):
            return response
        self.is_draining |= response.notice == pb.NOTICE_DRAINING
        self.is_outdated |= response.notice == pb.NOTICE_OUTDATED
        if response.notice == pb.NOTICE_ORDER:
            self.latest_order = response.order
        with self._lock:
            reply, sent_at = self._waiting.pop(response.request_id, (None, -math.inf))
        on_the_link = now - sent_at - response.chunk.timings.total_ms / 1e3
        self.quickest_round_trip = min(self.quickest_round_trip, on_the_link)
        if response.HasField("chunk"):
            self._round_trip_ms = 1e3 * (now - sent_at)
        if reply:
            reply.set_result(response)
        if self._events:
            self._events.put(Heard(self, response, now))
        return response

    def _await_first(
        self, calls: "deque[grpc.Future[pb.InferResponse]]", timeout: float
    ) -> pb.InferResponse:
        try:
            response = calls[0].result(timeout)
        except grpc.FutureTimeoutError:
            raise self._too_slow() from None
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.FAILED_PRECONDITION:  # our checkpoint is gone
                self.close(self._failure(error))
            raise self.broken or self._failure(error) from None
        calls.popleft()
        if changed := self._changed_checkpoint(response):
            self.close(changed)
            raise changed
        return response

    def _serialize(self, request: pb.InferRequest) -> bytes:
        if not request.HasField("episode"):  # which names its own checkpoint
            request.choice.CopyFrom(self._choice)
        message = request.SerializeToString()
        if len(message) > (limit := self.description.max_message_bytes):
            raise InvalidObservation(f"the request has {len(message)} bytes; the limit is {limit}")
        return message

    def _changed_checkpoint(self, response: pb.InferResponse) -> PolicyError | None:
        """Behind a proxy, Describe and Infer can reach different servers."""
        fingerprint = response.chunk.fingerprint or response.joined.fingerprint
        if fingerprint and fingerprint != self.description.fingerprint:
            return ServerUnavailable(f"{self.address} changed its checkpoint")
        return None

    def _too_slow(self) -> PolicyTimeout:
        return PolicyTimeout(f"{self.address} sent no chunk in time")

    def _failure(self, error: grpc.RpcError) -> PolicyError:
        if error.code() == grpc.StatusCode.UNIMPLEMENTED:
            return PolicyError(f"{self.address} is a gRPC server, but not pi0-serve")
        if error.code() == grpc.StatusCode.NOT_FOUND:
            return UnknownPolicy(f"{self.address}: {error.details()}")
        full = error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
        kind = ServerFull if full else ServerUnavailable
        return kind(f"{self.address} is unavailable: {explain(error, self._uses_tls)}")


def _single_infer(channel: grpc.Channel) -> "grpc.UnaryUnaryMultiCallable[bytes, pb.InferResponse]":
    """A stream for one request and its response."""
    return channel.unary_unary(_INFER, None, pb.InferResponse.FromString)
