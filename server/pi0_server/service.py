"""The gRPC methods of pi0.v1.PolicyService."""

from collections.abc import AsyncIterator
from typing import Any

import grpc

from pi0_proto import policy_pb2 as pb
from pi0_server.dispatcher import Dispatcher
from pi0_server.metrics import Metrics
from pi0_server.policy import Policy
from pi0_server.stream import RobotStream

SERVICE_NAME: str = pb.DESCRIPTOR.services_by_name["PolicyService"].full_name

Context = grpc.aio.ServicerContext[Any, Any]


class PolicyService:
    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics
        self._serving: tuple[Policy, Dispatcher] | None = None

    def open(self, policy: Policy, dispatcher: Dispatcher) -> None:
        self._serving = policy, dispatcher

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

    async def _describe(self, _: bytes, context: Context) -> pb.DescribeResponse:
        policy, _dispatcher = await self._when_serving(context)
        return policy.describe()

    async def _infer(self, messages: AsyncIterator[bytes], context: Context) -> None:
        stream = RobotStream(*await self._when_serving(context), self._metrics)
        with self._metrics.streams.track_inprogress():
            await stream.serve(messages, context.write)

    async def _when_serving(self, context: Context) -> tuple[Policy, Dispatcher]:
        if self._serving is None:
            await context.abort(grpc.StatusCode.UNAVAILABLE, "the policy is still loading")
        return self._serving
