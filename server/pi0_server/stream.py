"""One robot's Infer stream: each request in, exactly one response out."""

import asyncio
import logging
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from dataclasses import dataclass, field
from functools import partial

import grpc
from google.protobuf.message import DecodeError

from pi0_client.errors import InvalidObservation
from pi0_client.observations import write_matrix
from pi0_model.errors import InferenceError, ObservationError, UndecodableError
from pi0_model.transforms import ModelInput
from pi0_proto import policy_pb2 as pb
from pi0_server.admission import Needs
from pi0_server.dispatcher import Dispatcher, Outcome
from pi0_server.inputs import is_quick, read_request
from pi0_server.metrics import Metrics
from pi0_server.policy import Policy

log = logging.getLogger(__name__)

# Past this many unwritten responses the stream is not read, so a slow reader holds up only itself.
_MAX_UNANSWERED = 8
_HEARTBEAT_SECONDS = 0.04

Parse = Callable[[bytes], Awaitable[pb.InferRequest]]


class EndStream(Exception):
    """End the stream with a status that sends its client to another replica."""

    def __init__(self, code: grpc.StatusCode, details: str) -> None:
        self.code, self.details = code, details


@dataclass
class Fleet:
    """What all streams share."""

    policy: Policy
    dispatcher: Dispatcher
    metrics: Metrics
    joined: set["RobotStream"] = field(default_factory=set)


async def parse_protobuf(message: bytes) -> pb.InferRequest:
    return pb.InferRequest.FromString(message)


class RobotStream:
    def __init__(self, fleet: Fleet, parse: Parse) -> None:
        self._fleet, self._parse = fleet, parse
        self._cameras: Collection[str] = ()
        self._outgoing: asyncio.Queue[pb.InferResponse | EndStream | None] = asyncio.Queue()
        self._room = asyncio.Semaphore(_MAX_UNANSWERED)
        self._unanswered = 0
        self._heartbeat: asyncio.TimerHandle | None = None
        self._draining = False

    async def serve(
        self, messages: AsyncIterator[bytes], write: Callable[[pb.InferResponse], Awaitable[None]]
    ) -> None:
        reading = asyncio.create_task(self._read(messages))
        reading.add_done_callback(lambda _: self._outgoing.put_nowait(None))
        try:
            while (response := await self._outgoing.get()) is not None:
                if isinstance(response, EndStream):
                    raise response
                await write(response)
                if not response.notice:
                    self._fleet.metrics.count(response)
                    self._room.release()
            await reading
        finally:
            reading.cancel()
            self._fleet.dispatcher.leave(self)
            self._fleet.joined.discard(self)

    def drain(self) -> None:
        """A robot that has joined is told to move. Any other stream ends once it is idle."""
        self._draining = True
        if self in self._fleet.joined:
            self._outgoing.put_nowait(pb.InferResponse(notice=pb.NOTICE_DRAINING))
        elif not self._unanswered:
            self._outgoing.put_nowait(EndStream(grpc.StatusCode.UNAVAILABLE, "it is shutting down"))

    async def _read(self, messages: AsyncIterator[bytes]) -> None:
        async for message in messages:
            await self._room.acquire()
            await self._accept(message)
        for _ in range(_MAX_UNANSWERED):  # the client has said all; let its answers go out
            await self._room.acquire()

    async def _accept(self, message: bytes) -> None:
        arrived, request = time.monotonic(), pb.InferRequest()
        transforms = self._fleet.policy.transforms
        self._unanswered += 1
        self._beat_later()
        try:
            request = await self._parse(message)
            if request.HasField("join"):
                return self._join(request)
            read = partial(read_request, request, transforms, self._cameras)
            quick = is_quick(request, transforms.recipe.image_size)
            item, self._cameras = read() if quick else await asyncio.to_thread(read)
        except Exception as error:
            return self._respond(_refusal(request.request_id, error))
        response = pb.InferResponse(request_id=request.request_id)
        response.chunk.timings.prepare_ms = 1e3 * (time.monotonic() - arrived)
        response.chunk.masked_cameras.extend(
            c.key for c in transforms.recipe.model_cameras if c.key not in self._cameras
        )
        deadline = (
            arrived + request.deadline_ms / 1e3 if request.HasField("deadline_ms") else math.inf
        )
        answer = partial(self._answer, response, item, arrived, deadline)
        self._fleet.dispatcher.submit(self, item, deadline, answer)

    def _join(self, request: pb.InferRequest) -> None:
        fleet, join = self._fleet, request.join
        recipe = fleet.policy.transforms.recipe
        if self in fleet.joined:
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
        if self._draining or fleet.dispatcher.is_stuck:
            details = "it is shutting down" if self._draining else "its engine is stuck"
            return self._respond(EndStream(grpc.StatusCode.UNAVAILABLE, details))
        if needs.rate and not fleet.dispatcher.admission.admit(self, needs):
            fleet.metrics.robots_refused.inc()
            details = "it is full: with one more robot, some would be late"
            return self._respond(EndStream(grpc.StatusCode.RESOURCE_EXHAUSTED, details))
        fleet.joined.add(self)
        joined = pb.Joined(fingerprint=fleet.policy.fingerprint)
        self._respond(pb.InferResponse(request_id=request.request_id, joined=joined))

    def _answer(
        self,
        response: pb.InferResponse,
        item: ModelInput,
        arrived: float,
        deadline: float,
        outcome: Outcome | InferenceError | None,
    ) -> None:
        if outcome is None:
            response.superseded.SetInParent()
            return self._respond(response)
        if isinstance(outcome, InferenceError):
            return self._respond(_refusal(response.request_id, outcome))
        fleet, chunk, timings = self._fleet, response.chunk, response.chunk.timings
        try:
            actions, chunk.zero_filled = fleet.policy.transforms.decode(outcome.actions)
            write_matrix(chunk.actions, fleet.policy.transforms.finish(item, actions))
        except Exception as error:
            if isinstance(error, UndecodableError):
                fleet.metrics.undecodable.inc()
            return self._respond(_refusal(response.request_id, error))
        chunk.fingerprint, chunk.robots = fleet.policy.fingerprint, len(fleet.joined)
        timings.vision_ms, timings.prefix_ms, timings.denoise_ms = outcome.times
        timings.queue_ms, timings.batch_size = outcome.queue_ms, outcome.batch_size
        timings.total_ms = 1e3 * ((now := time.monotonic()) - arrived)
        if now > deadline:
            fleet.metrics.deadlines_missed.inc()
        self._respond(response)

    def _respond(self, response: pb.InferResponse | EndStream) -> None:
        self._unanswered -= 1
        self._outgoing.put_nowait(response)
        if not self._unanswered and self._heartbeat:
            self._heartbeat.cancel()
            self._heartbeat = None
        if self._draining and self not in self._fleet.joined:
            self.drain()

    def _beat_later(self) -> None:
        if self._heartbeat is None and self in self._fleet.joined:
            self._heartbeat = asyncio.get_running_loop().call_later(_HEARTBEAT_SECONDS, self._beat)

    def _beat(self) -> None:
        """Lets a robot tell a busy server from a frozen one long before its deadline."""
        self._heartbeat = None
        if self._outgoing.empty() and not self._fleet.dispatcher.is_stuck:
            self._outgoing.put_nowait(pb.InferResponse(notice=pb.NOTICE_WORKING))
        self._beat_later()


def _refusal(request_id: int, error: Exception) -> pb.InferResponse:
    code, message = pb.ERROR_CODE_INVALID_OBSERVATION, str(error)
    if isinstance(error, DecodeError):
        request_id, message = 0, "the message is not a pi0.v1.InferRequest"
    elif isinstance(error, InferenceError):
        code = pb.ERROR_CODE_INFERENCE_FAILED
    elif not isinstance(error, ObservationError | InvalidObservation):
        log.error("request %d failed", request_id, exc_info=error)
        code, message = pb.ERROR_CODE_INFERENCE_FAILED, "the server failed; see its log"
    log.debug("request %d refused: %r", request_id, message)
    return pb.InferResponse(request_id=request_id, error=pb.Error(code=code, message=message))
