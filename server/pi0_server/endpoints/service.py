"""The gRPC methods of pi0.v1.PolicyService."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import grpc

from pi0_proto import policy_pb2 as pb
from pi0_server.access.access import Access
from pi0_server.batching.admission import Needs
from pi0_server.batching.dispatcher import Dispatcher
from pi0_server.endpoints.stream import Caller, EndStream, Parse, RobotStream, parse_protobuf
from pi0_server.monitoring.metrics import Metrics
from pi0_server.policies.pipeline import Pipeline
from pi0_server.policies.policy import MAX_STREAMS, Policy

SERVICE_NAME: str = pb.DESCRIPTOR.services_by_name["PolicyService"].full_name

Context = grpc.aio.ServicerContext[Any, Any]


class PolicyService:
    def __init__(self, metrics: Metrics, access: Access) -> None:
        self._metrics, self._access = metrics, access
        self._pipeline: Pipeline | None = None
        self._streams: set[RobotStream] = set()
        self._draining = False
        self.opened = asyncio.Event()
        metrics.streams.set_function(lambda: len(self._streams))

    def open(self, policy: Policy, dispatcher: Dispatcher) -> None:
        pipeline = self._pipeline = Pipeline(policy, dispatcher, self._metrics)
        metrics, recipe = self._metrics, policy.transforms.recipe
        half_chunk = recipe.action_horizon / 2 / (recipe.control_hz or 50)  # Controller's default
        cameras = len(recipe.model_cameras) + len(recipe.black_slots)
        usual = Needs(1 / half_chunk, half_chunk, cameras, recipe.max_prompt_tokens // 2)

        def load() -> float:
            robots, spare = dispatcher.admission.occupancy(usual, MAX_STREAMS)
            return robots / (robots + spare)

        metrics.robots.set_function(lambda: len(pipeline.joined))
        metrics.spare_robots.set_function(
            lambda: 0 if self._draining else dispatcher.admission.occupancy(usual, MAX_STREAMS)[1]
        )
        metrics.robot_load.set_function(load)
        metrics.device_memory.set_function(policy.device_bytes)
        labels = ("policy", "fingerprint", "engine")
        metrics.policy.info({label: getattr(policy.description, label) for label in labels})
        metrics.engine_fallback.set(policy.fallback is not None)
        self.opened.set()

    async def drain(self) -> None:
        """Returns when the last stream has ended."""
        self._draining = True
        for stream in self._streams:
            stream.drain()
        while self._streams:
            await asyncio.sleep(0.02)

    async def follow_tokens(self) -> None:
        def end_revoked_streams() -> None:
            for stream in self._streams:
                if self._access.holder(stream.caller.authorization) is None:
                    stream.end(EndStream(grpc.StatusCode.UNAUTHENTICATED, "the token was revoked"))

        if self._access.tokens:
            await self._access.tokens.follow(end_revoked_streams)

    def identify(self, peer: str, authorization: str | None) -> Caller:
        if (holder := self._access.holder(authorization)) is None:
            self._metrics.refusals["token"].inc()
            problem = "the token is wrong or revoked" if authorization else "it needs a token"
            raise EndStream(grpc.StatusCode.UNAUTHENTICATED, problem)
        return Caller(peer, holder, authorization)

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
        caller: Caller,
        messages: AsyncIterator[bytes],
        write: Callable[[pb.InferResponse], Awaitable[None]],
        parse: Parse = parse_protobuf,
    ) -> None:
        """One robot's requests, from either endpoint. Raises EndStream."""
        stream = RobotStream(self.available_pipeline(), caller, parse)
        if len(self._streams) >= MAX_STREAMS:
            self._metrics.refusals["streams"].inc()
            raise EndStream(grpc.StatusCode.RESOURCE_EXHAUSTED, f"it has {MAX_STREAMS} streams")
        self._streams.add(stream)
        try:
            await stream.serve(messages, write)
        finally:
            self._streams.discard(stream)

    def available_pipeline(self) -> Pipeline:
        if self._pipeline is None or self._draining:
            reason = "it is shutting down" if self._draining else "the policy is still loading"
            raise EndStream(grpc.StatusCode.UNAVAILABLE, reason)
        return self._pipeline

    async def _describe(self, _: bytes, context: Context) -> pb.DescribeResponse:
        try:
            self._identify(context)
            pipeline = self.available_pipeline()
        except EndStream as end:
            await context.abort(end.code, end.details)
        description = pb.DescribeResponse(robots=len(pipeline.joined))
        description.MergeFrom(pipeline.policy.description)
        return description

    async def _infer(self, messages: AsyncIterator[bytes], context: Context) -> None:
        try:
            await self.serve_stream(self._identify(context), messages, context.write)
        except EndStream as end:
            await context.abort(end.code, end.details)

    def _identify(self, context: Context) -> Caller:
        sent = (str(v) for key, v in context.invocation_metadata() or () if key == "authorization")
        return self.identify(context.peer(), next(sent, None))
