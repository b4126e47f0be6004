"""The gRPC methods of pi0.v1.PolicyService."""

import asyncio
import time
from functools import partial

import grpc
from google.protobuf.message import DecodeError

from pi0_client.recording.recorder import Recorder
from pi0_model.errors import ObservationError
from pi0_proto import policy_pb2 as pb
from pi0_server.access.access import Access
from pi0_server.batching.dispatcher import Dispatcher
from pi0_server.catalog.catalog import Catalog
from pi0_server.endpoints import gauges
from pi0_server.endpoints.budget import Budget
from pi0_server.endpoints.caller import Caller
from pi0_server.endpoints.grpc_calls import Call, Handler
from pi0_server.endpoints.limits import EndStream, check_field_count
from pi0_server.endpoints.member import choose_version
from pi0_server.endpoints.operator import OPERATOR_SERVICE, OperatorService
from pi0_server.endpoints.standard_services import StandardServices
from pi0_server.endpoints.stream import Parse, Read, RobotStream, Write
from pi0_server.fleet.holds import Holds
from pi0_server.fleet.roster import Roster
from pi0_server.monitoring.metrics import Metrics
from pi0_server.monitoring.robots import RobotMetrics
from pi0_server.policies.inputs import Incoming
from pi0_server.policies.pipeline import Pipeline
from pi0_server.policies.policy import MAX_STREAMS
from pi0_server.policies.version import Version

SERVICE_NAME: str = pb.DESCRIPTOR.services_by_name["PolicyService"].full_name
IDLE_SECONDS = 60.0  # after which a full server may end a stream


def _parse_protobuf(message: bytes | bytearray) -> Incoming:
    check_field_count(message)
    try:
        return Incoming(pb.InferRequest.FromString(message))  # type: ignore[arg-type]
    except DecodeError:
        raise ObservationError("the message is not a pi0.v1.InferRequest") from None


class PolicyService:
    def __init__(
        self,
        metrics: Metrics,
        access: Access,
        catalog: Catalog,
        recorder: Recorder | None,
        holds: Holds,
    ) -> None:
        self._catalog = catalog
        self._metrics, self._access, self._recorder = metrics, access, recorder
        self._pipeline: Pipeline | None = None
        self._streams: set[RobotStream] = set()
        self._draining = False
        self.opened = asyncio.Event()
        self.standard = StandardServices(SERVICE_NAME, OPERATOR_SERVICE)
        self._roster = roster = Roster(holds)
        self._operator = OperatorService(access, metrics, roster, catalog, self._streams)
        gauges.show_catalog(metrics, catalog)
        metrics.registry.register(RobotMetrics(lambda: roster.entries(time.monotonic())))
        self._budget = budget = Budget()
        metrics.dropped_records.set_function(lambda: recorder.dropped if recorder else 0)
        metrics.streams.set_function(lambda: len(self._streams))
        metrics.message_bytes.set_function(
            lambda: budget.for_robots.total + budget.for_others.total
        )
        metrics.token_file_problems.set_function(
            lambda: sum(len(tokens.problems) for tokens in access.token_files)
        )

    def open(self, dispatcher: Dispatcher) -> None:
        pipeline = self._pipeline = Pipeline(dispatcher, self._metrics)
        self._metrics.robots.set_function(
            lambda: len(pipeline.joined) - self._roster.count_cut_off_streams(time.monotonic())
        )
        gauges.show_places(self._metrics, self._catalog, dispatcher, lambda: self._draining)
        self.opened.set()

    def review_streams(self) -> None:
        now = time.monotonic()
        for stream in self._streams:
            stream.review(now)

    def choose(self, choice: pb.Choice) -> Version:
        """Raises EndStream."""
        self.available_pipeline()
        return choose_version(self._catalog, choice, self._metrics)

    async def drain(self) -> None:
        """Returns when the last stream has ended."""
        for stream in self._streams:
            stream.drain()
        await self.stop()

    async def stop(self) -> None:
        """Take no new stream, and return when the last one has ended."""
        self._draining = True
        while self._streams:
            await asyncio.sleep(0.02)

    async def follow_tokens(self) -> None:
        def end_revoked_streams() -> None:
            for stream in self._streams:
                if self._access.holder(stream.caller.authorization) is None:
                    stream.end(EndStream(grpc.StatusCode.UNAUTHENTICATED, "the token was revoked"))

        await asyncio.gather(*(t.follow(end_revoked_streams) for t in self._access.token_files))

    def identify(self, peer: str, authorization: str | None) -> Caller:
        if (holder := self._access.holder(authorization)) is None:
            self._metrics.refusals["token"].inc()
            problem = "the token is wrong or revoked" if authorization else "it needs a token"
            raise EndStream(grpc.StatusCode.UNAUTHENTICATED, problem)
        return Caller(peer, holder, authorization, self._access.operator(authorization) is not None)

    def route(self, path: str, peer: str, authorization: str | None) -> Handler:
        """Judge a gRPC call before any of its messages is read. Raises EndStream."""
        if path in self.standard.handlers:
            has_token = self._access.holder(authorization) is not None
            return self.standard.handlers[path]._replace(has_token=has_token)
        if path == f"/{SERVICE_NAME}/Describe":
            self.identify(peer, authorization)
            return Handler(self._describe, has_token=True)
        if path == f"/{SERVICE_NAME}/Infer":
            infer = partial(self._infer, self.identify(peer, authorization))
            return Handler(infer, has_token=True, is_robot=True)
        if path.startswith(prefix := f"/{OPERATOR_SERVICE}/"):
            return self._operator.route(path.removeprefix(prefix), peer, authorization)
        raise EndStream(grpc.StatusCode.UNIMPLEMENTED, "there is no such method")

    async def serve_stream(
        self, caller: Caller, read: Read, write: Write, parse: Parse, version: Version | None = None
    ) -> None:
        """One robot's requests, from either endpoint. Raises EndStream.

        With no `version`, the first request chooses one.
        """
        self.identify(caller.peer, caller.authorization)  # it may have waited for the policy
        pipeline = self.available_pipeline()
        stream = RobotStream(
            pipeline, self._catalog, self._budget, self._roster, self._recorder, self._streams,
            caller, parse,
        )  # fmt: skip
        if len(self._streams) >= MAX_STREAMS:
            self._metrics.refusals["streams"].inc()
            self._end_idlest_stream()
            raise EndStream(grpc.StatusCode.RESOURCE_EXHAUSTED, f"it has {MAX_STREAMS} streams")
        if version:
            stream.member.take(version)
        self._streams.add(stream)
        try:
            await stream.serve(read, write)
        finally:
            self._streams.discard(stream)

    def _end_idlest_stream(self) -> None:
        """So that the refused robot's next try succeeds, though a client leaves streams open."""
        idle = [stream for stream in self._streams if stream.is_idle]
        idlest = min(idle, key=lambda stream: stream.presence.heard_at, default=None)
        if idlest and time.monotonic() - idlest.presence.heard_at > IDLE_SECONDS:
            details = "this stream was idle, and the server needed its place"
            idlest.end(EndStream(grpc.StatusCode.UNAVAILABLE, details))

    def available_pipeline(self) -> Pipeline:
        if self._pipeline is None or self._draining:
            reason = "it is shutting down" if self._draining else "the policy is still loading"
            raise EndStream(grpc.StatusCode.UNAVAILABLE, reason)
        return self._pipeline

    async def _describe(self, call: Call) -> None:
        request = pb.DescribeRequest.FromString(bytes(await call.read() or b""))
        version, robots = self.choose(request.choice), len(self.available_pipeline().joined)
        description = pb.DescribeResponse(robots=robots, policy_name=version.name)
        description.MergeFrom(version.policy.description)
        await call.write(description)

    async def _infer(self, caller: Caller, call: Call) -> None:
        await self.serve_stream(caller, call.read, call.write, _parse_protobuf)
