"""One robot's stream: reading its requests in order, and writing exactly one response to each."""

import asyncio
import itertools
import logging
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field

import grpc
from google.protobuf.message import DecodeError

from pi0_model.errors import ObservationError
from pi0_proto import policy_pb2 as pb
from pi0_server.batching.admission import Needs
from pi0_server.endpoints.limits import RateLimit, check_field_count
from pi0_server.monitoring.logs import RobotLog
from pi0_server.policies.pipeline import Pipeline, Robot
from pi0_server.policies.policy import MAX_REQUESTS_PER_SECOND

# Past this many unwritten responses the stream is not read, so a slow reader holds up only itself.
_MAX_UNWRITTEN = 8
_HEARTBEAT_SECONDS = 0.04
_stream_numbers = itertools.count(1)

Parse = Callable[[bytes], Awaitable[pb.InferRequest]]


class EndStream(Exception):
    """End the stream with a status that sends its client to another replica."""

    def __init__(self, code: grpc.StatusCode, details: str) -> None:
        self.code, self.details = code, details


@dataclass(frozen=True)
class Caller:
    peer: str
    holder: str  # its token's name
    authorization: str | None = field(repr=False)


async def parse_protobuf(message: bytes) -> pb.InferRequest:
    check_field_count(message)
    try:
        return pb.InferRequest.FromString(message)
    except DecodeError:
        raise ObservationError("the message is not a pi0.v1.InferRequest") from None


class RobotStream:
    def __init__(self, pipeline: Pipeline, caller: Caller, parse: Parse) -> None:
        self._pipeline, self.caller, self._parse = pipeline, caller, parse
        name = f"stream-{next(_stream_numbers)}"  # until it joins under its own
        self._robot = Robot(RobotLog(name, caller.peer, caller.holder))
        self._rate = RateLimit(MAX_REQUESTS_PER_SECOND)
        self._ending: EndStream | None = None
        self._answering: set[asyncio.Task[None]] = set()
        self._outgoing: asyncio.Queue[pb.InferResponse | EndStream | None] = asyncio.Queue()
        self._unwritten = asyncio.Semaphore(_MAX_UNWRITTEN)
        self._unanswered = 0
        self._heartbeat: asyncio.TimerHandle | None = None
        self._draining = False

    @property
    def _has_joined(self) -> bool:
        return self._robot in self._pipeline.joined

    async def serve(
        self, messages: AsyncIterator[bytes], write: Callable[[pb.InferResponse], Awaitable[None]]
    ) -> None:
        reading = asyncio.create_task(self._read(messages))
        reading.add_done_callback(lambda _: self._outgoing.put_nowait(None))
        try:
            while (response := await self._outgoing.get()) is not None:
                if self._ending:
                    raise self._ending
                if isinstance(response, EndStream):
                    raise response
                await write(response)
                if not response.notice:
                    self._pipeline.metrics.count(response)
                    self._unwritten.release()
            await reading
        finally:
            for task in (reading, *self._answering):
                task.cancel()
            self._stop_heartbeat()
            self._pipeline.dispatcher.leave(self._robot)
            if self._has_joined:
                self._pipeline.joined.remove(self._robot)
                self._robot.log.write(logging.INFO, "a robot left")

    def end(self, reason: EndStream) -> None:
        """Ahead of any response that has not left yet."""
        self._ending = reason
        self._outgoing.put_nowait(reason)
        self._robot.log.write(logging.WARNING, f"ending a stream: {reason.details}")

    def drain(self) -> None:
        """A robot that has joined is told to move. Any other stream ends once it is idle."""
        self._draining = True
        if self._has_joined:
            self._outgoing.put_nowait(pb.InferResponse(notice=pb.NOTICE_DRAINING))
        elif not self._unanswered:
            self._outgoing.put_nowait(EndStream(grpc.StatusCode.UNAVAILABLE, "it is shutting down"))

    async def _read(self, messages: AsyncIterator[bytes]) -> None:
        async for message in messages:
            await self._unwritten.acquire()
            self._unanswered += 1
            self._start_heartbeat()
            may_read_on = asyncio.Event()
            task = asyncio.create_task(self._handle(message, may_read_on.set))
            self._answering.add(task)
            task.add_done_callback(self._answering.discard)
            await may_read_on.wait()
        for _ in range(_MAX_UNWRITTEN):  # the client has said all; let its answers go out
            await self._unwritten.acquire()

    async def _handle(self, message: bytes, read_on: Callable[[], None]) -> None:
        arrived, pipeline, request = time.monotonic(), self._pipeline, pb.InferRequest()
        try:
            request = await self._parse(message)
            self._rate.take(arrived)
            pipeline.metrics.add_report(request.report)
            if request.HasField("join"):
                self._respond(self._join(request))
            else:
                self._respond(await pipeline.answer(request, self._robot, arrived, read_on))
        except Exception as error:
            self._respond(pipeline.refusal(error, self._robot, request.request_id))
        read_on()

    def _join(self, request: pb.InferRequest) -> pb.InferResponse | EndStream:
        pipeline, join = self._pipeline, request.join
        recipe = pipeline.policy.transforms.recipe
        if self._has_joined:
            raise ObservationError("this stream has joined already")
        if not all(0 <= value < math.inf for value in (join.requests_per_second, join.deadline_ms)):
            raise ObservationError("a join's rate and deadline must be finite, and 0 or more")
        most_cameras = len(recipe.model_cameras)
        needs = Needs(
            join.requests_per_second,
            join.deadline_ms / 1e3,
            cameras=min(join.cameras or most_cameras, most_cameras) + len(recipe.black_slots),
            tokens=recipe.max_prompt_tokens // 2,  # until its first request shows
            robot_id=join.robot_id[:64],
        )
        if self._draining or pipeline.dispatcher.is_stuck:
            details = "it is shutting down" if self._draining else "its engine is stuck"
            return EndStream(grpc.StatusCode.UNAVAILABLE, details)
        if needs.rate and not pipeline.dispatcher.admission.admit(self._robot, needs):
            pipeline.metrics.robots_refused.inc()
            details = "it is full: with one more robot, some would be late"
            return EndStream(grpc.StatusCode.RESOURCE_EXHAUSTED, details)
        pipeline.joined.add(self._robot)
        self._robot.log.robot = needs.robot_id or self._robot.log.robot
        self._robot.log.write(logging.INFO, "a robot joined")
        joined = pb.Joined(fingerprint=pipeline.policy.fingerprint)
        return pb.InferResponse(request_id=request.request_id, joined=joined)

    def _respond(self, response: pb.InferResponse | EndStream) -> None:
        self._unanswered -= 1
        self._outgoing.put_nowait(response)
        if not self._unanswered:
            self._stop_heartbeat()
        if self._draining and not self._has_joined:
            self.drain()

    def _start_heartbeat(self) -> None:
        if self._heartbeat is None and self._has_joined:
            self._heartbeat = asyncio.get_running_loop().call_later(_HEARTBEAT_SECONDS, self._beat)

    def _stop_heartbeat(self) -> None:
        if self._heartbeat:
            self._heartbeat.cancel()
            self._heartbeat = None

    def _beat(self) -> None:
        """Lets a robot tell a busy server from a frozen one long before its deadline."""
        self._heartbeat = None
        if self._outgoing.empty() and not self._pipeline.dispatcher.is_stuck:
            self._outgoing.put_nowait(pb.InferResponse(notice=pb.NOTICE_WORKING))
        self._start_heartbeat()
