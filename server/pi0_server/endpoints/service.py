"""The gRPC methods of pi0.v1.PolicyService."""

import asyncio
import time
from functools import partial

import grpc

from pi0_client.recording.recorder import Recorder
from pi0_proto import policy_pb2 as pb
from pi0_server.access.access import Access
from pi0_server.batching.admission import Needs
from pi0_server.batching.dispatcher import Dispatcher
from pi0_server.endpoints.budget import Budget
from pi0_server.endpoints.grpc_calls import Call, Handler
from pi0_server.endpoints.limits import EndStream
from pi0_server.endpoints.operator import OPERATOR_SERVICE, OperatorService
from pi0_server.endpoints.standard_services import StandardServices
from pi0_server.endpoints.stream import Caller, Parse, Read, RobotStream, Write, parse_protobuf
from pi0_server.fleet.roster import Roster
from pi0_server.monitoring.metrics import Metrics
from pi0_server.monitoring.robots import RobotMetrics
from pi0_server.policies.pipeline import Pipeline
from pi0_server.policies.policy import MAX_STREAMS, Policy

SERVICE_NAME: str = pb.DESCRIPTOR.services_by_name["PolicyService"].full_name


class PolicyService:
    def __init__(self, metrics: Metrics, access: Access, recorder: Recorder | None) -> None:
        self._metrics, self._access, self._recorder = metrics, access, recorder
        self._pipeline: Pipeline | None = None
        self._streams: set[RobotStream] = set()
        self._draining = False
        self.opened = asyncio.Event()
        self.standard = StandardServices(SERVICE_NAME, OPERATOR_SERVICE)
        self._roster = roster = Roster()
        self._operator = OperatorService(access, metrics, roster, self._streams)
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

    def open(self, policy: Policy, dispatcher: Dispatcher) -> None:
        pipeline = self._pipeline = Pipeline(policy, dispatcher, self._metrics)
        metrics, recipe = self._metrics, policy.transforms.recipe
        half_chunk = recipe.action_horizon / 2 / (recipe.control_hz or 50)  # Controller's default
        cameras = len(recipe.model_cameras) + len(recipe.black_slots)
        usual = Needs(1 / half_chunk, half_chunk, cameras, recipe.max_prompt_tokens // 2)

        def load() -> float:
            robots, spare = dispatcher.occupancy(usual, MAX_STREAMS)
            return robots / (robots + spare)

        metrics.robots.set_function(
            lambda: len(pipeline.joined) - self._roster.count_cut_off_streams(time.monotonic())
        )
        metrics.spare_robots.set_function(
            lambda: 0 if self._draining else dispatcher.occupancy(usual, MAX_STREAMS)[1]
        )
        metrics.robot_load.set_function(load)
        metrics.device_memory.set_function(policy.device_bytes)
        labels = ("policy", "fingerprint", "engine")
        metrics.policy.info({label: getattr(policy.description, label) for label in labels})
        metrics.engine_fallback.set(policy.fallback is not None)
        self._operator.description = policy.description
        self.opened.set()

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

    async def serve_stream(self, caller: Caller, read: Read, write: Write, parse: Parse) -> None:
        """One robot's requests, from either endpoint. Raises EndStream."""
        self.identify(caller.peer, caller.authorization)  # it may have waited for the policy
        stream = RobotStream(
            self.available_pipeline(), self._budget, self._roster, self._recorder, caller, parse
        )
        if len(self._streams) >= MAX_STREAMS:
            self._metrics.refusals["streams"].inc()
            raise EndStream(grpc.StatusCode.RESOURCE_EXHAUSTED, f"it has {MAX_STREAMS} streams")
        self._streams.add(stream)
        try:
            await stream.serve(read, write)
        finally:
            self._streams.discard(stream)

    def available_pipeline(self) -> Pipeline:
        if self._pipeline is None or self._draining:
            reason = "it is shutting down" if self._draining else "the policy is still loading"
            raise EndStream(grpc.StatusCode.UNAVAILABLE, reason)
        return self._pipeline

    async def _describe(self, call: Call) -> None:
        await call.read()
        pipeline = self.available_pipeline()
        description = pb.DescribeResponse(robots=len(pipeline.joined))
        description.MergeFrom(pipeline.policy.description)
        await call.write(description)

    async def _infer(self, caller: Caller, call: Call) -> None:
        await self.serve_stream(caller, call.read, call.write, parse_protobuf)
