"""The gRPC methods of pi0.v1.PolicyService."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import grpc

from pi0_proto import policy_pb2 as pb
from pi0_server.dispatcher import Dispatcher
from pi0_server.metrics import Metrics
from pi0_server.policy import MAX_STREAMS, Policy
from pi0_server.stream import EndStream, Fleet, Parse, RobotStream, parse_protobuf

SERVICE_NAME: str = pb.DESCRIPTOR.services_by_name["PolicyService"].full_name

Context = grpc.aio.ServicerContext[Any, Any]


class PolicyService:
    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics
        self._fleet: Fleet | None = None
        self._streams: set[RobotStream] = set()
        self._draining = False
        self.opened = asyncio.Event()
        metrics.streams.set_function(lambda: len(self._streams))

    def open(self, policy: Policy, dispatcher: Dispatcher) -> None:
        fleet = self._fleet = Fleet(policy, dispatcher, self._metrics)
        self._metrics.robots.set_function(lambda: len(fleet.joined))
        self.opened.set()

    async def drain(self) -> None:
        """Returns when the last stream has ended."""
        self._draining = True
        for stream in self._streams:
            stream.drain()
        while self._streams:
            await asyncio.sleep(0.02)

    def handler(self) -> grpc.GenericRpcHandler:
        """Not the generated one: there, a message that does not parse would end the stream."""
        methods: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
            "Describe": grpc.unary_unary_rpc_method_handler(
                self._describe, response_serializer=pb.DescribeResponse.SerializeToString
            ),
            "Infer": grpc.stream_stream_rpc_method_handler(
                self._infer, response_serializer=pb.InferResponse.SerializeToString
            ),
        }
        return grpc.method_handlers_generic_handler(SERVICE_NAME, methods)

    async def serve_stream(
        self,
        messages: AsyncIterator[bytes],
        write: Callable[[pb.InferResponse], Awaitable[None]],
        parse: Parse = parse_protobuf,
    ) -> None:
        """One robot's requests, from either endpoint. Raises EndStream."""
        stream = RobotStream(self.available_fleet(), parse)
        if len(self._streams) >= MAX_STREAMS:
            raise EndStream(grpc.StatusCode.RESOURCE_EXHAUSTED, f"it has {MAX_STREAMS} streams")
        self._streams.add(stream)
        try:
            await stream.serve(messages, write)
        finally:
            self._streams.discard(stream)

    def available_fleet(self) -> Fleet:
        if self._fleet is None or self._draining:
            reason = "it is shutting down" if self._draining else "the policy is still loading"
            raise EndStream(grpc.StatusCode.UNAVAILABLE, reason)
        return self._fleet

    async def _describe(self, _: bytes, context: Context) -> pb.DescribeResponse:
        try:
            fleet = self.available_fleet()
        except EndStream as end:
            await context.abort(end.code, end.details)
        description = fleet.policy.describe()
        description.robots = len(fleet.joined)
        return description

    async def _infer(self, messages: AsyncIterator[bytes], context: Context) -> None:
        try:
            await self.serve_stream(messages, context.write)
        except EndStream as end:
            await context.abort(end.code, end.details)
