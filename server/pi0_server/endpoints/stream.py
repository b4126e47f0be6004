"""One robot's Infer stream: each request in, exactly one response out."""

import asyncio
import itertools
import logging
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from dataclasses import dataclass, field
from functools import partial

import grpc
from google.protobuf.message import DecodeError

from pi0_client.errors import InvalidObservation
from pi0_client.wire.requests import write_matrix
from pi0_model.errors import InferenceError, ObservationError, UndecodableError
from pi0_model.transforms import ModelInput
from pi0_proto import policy_pb2 as pb
from pi0_server.batching.admission import Needs
from pi0_server.batching.dispatcher import Dispatcher, Outcome
from pi0_server.endpoints.limits import RateLimit, TooManyRequests, check_field_count
from pi0_server.monitoring.metrics import Metrics
from pi0_server.policies.inputs import is_quick, read_request
from pi0_server.policies.policy import MAX_REQUESTS_PER_SECOND, Policy

log = logging.getLogger(__name__)

# Past this many unwritten responses the stream is not read, so a slow reader holds up only itself.
_MAX_UNANSWERED = 8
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


@dataclass
class Fleet:
    """What all streams share."""

    policy: Policy
    dispatcher: Dispatcher
    metrics: Metrics
    joined: set["RobotStream"] = field(default_factory=set)


async def parse_protobuf(message: bytes) -> pb.InferRequest:
    check_field_count(message)
    return pb.InferRequest.FromString(message)


class RobotStream:
    def __init__(self, fleet: Fleet, caller: Caller, parse: Parse) -> None:
        self._fleet, self.caller, self._parse = fleet, caller, parse
        self._robot_id = f"stream-{next(_stream_numbers)}"  # until it joins under its own
        self._rate = RateLimit(MAX_REQUESTS_PER_SECOND)
        self._logged: set[str] = set()
        self._ending: EndStream | None = None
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
                if self._ending:
                    raise self._ending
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
            if self in self._fleet.joined:
                self._fleet.joined.remove(self)
                self._log(logging.INFO, "a robot left")

    def end(self, reason: EndStream) -> None:
        """Ahead of any response that has not left yet."""
        self._ending = reason
        self._outgoing.put_nowait(reason)
        self._log(logging.WARNING, f"ending a stream: {reason.details}")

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
            self._rate.take(arrived)
            self._fleet.metrics.add_report(request.report)
            if request.HasField("join"):
                return self._join(request)
            read = partial(read_request, request, transforms, self._cameras)
            quick = is_quick(request, transforms.recipe.image_size)
            item, self._cameras = read() if quick else await asyncio.to_thread(read)
        except Exception as error:
            return self._refuse(request.request_id, error)
        if item.far_state:
            self._fleet.metrics.far_states.inc()
            far = f"the state is far outside the training range at {list(item.far_state)}"
            self._log_once("units", f"{far}; check its units", request.request_id)
        response = pb.InferResponse(request_id=request.request_id)
        response.chunk.timings.prepare_ms = 1e3 * (time.monotonic() - arrived)
        response.chunk.masked_cameras.extend(
            c.key for c in transforms.recipe.model_cameras if c.key not in self._cameras
        )
        cameras, sent = transforms.recipe.cameras, self._cameras
        if absent := [c.key for c in cameras if c.use == "optional" and c.key not in sent]:
            self._log_once("masked", f"serving without the cameras {absent}", request.request_id)
        if extra := [c.key for c in cameras if c.use == "empty" and c.key in sent]:
            problem = f"it trained without the cameras {extra}, and even black frames count"
            self._log_once("extra", problem, request.request_id)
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
        self._robot_id = needs.robot_id or self._robot_id
        self._log(logging.INFO, "a robot joined")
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
            return self._refuse(response.request_id, outcome)
        fleet, chunk, timings = self._fleet, response.chunk, response.chunk.timings
        try:
            actions, chunk.zero_filled = fleet.policy.transforms.decode(outcome.actions)
            write_matrix(chunk.actions, fleet.policy.transforms.finish(item, actions))
        except Exception as error:
            return self._refuse(response.request_id, error)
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

    def _refuse(self, request_id: int, error: Exception) -> None:
        metrics, code, message = self._fleet.metrics, pb.ERROR_CODE_INVALID_OBSERVATION, str(error)
        if isinstance(error, DecodeError):
            cause, message = "request", "the message is not a pi0.v1.InferRequest"
        elif isinstance(error, ObservationError | InvalidObservation):
            cause = getattr(error, "cause", "frame")  # the client's own checks are of frames
            code = pb.ERROR_CODE_TOO_MANY_REQUESTS if isinstance(error, TooManyRequests) else code
        else:
            cause, code = "inference", pb.ERROR_CODE_INFERENCE_FAILED
            if not isinstance(error, InferenceError):
                log.error("request %d failed", request_id, exc_info=error)
                message = "the server failed; see its log"
        if cause in metrics.refusals:
            metrics.refusals[cause].inc()
        if isinstance(error, UndecodableError):
            metrics.undecodable.inc()
        self._log_once(cause, f"a request was refused: {message!r}", request_id)
        self._respond(
            pb.InferResponse(request_id=request_id, error=pb.Error(code=code, message=message))
        )

    def _log_once(self, cause: str, message: str, request_id: int) -> None:
        """A robot repeats its mistake on every request."""
        level = logging.DEBUG if cause in self._logged else logging.WARNING
        self._logged.add(cause)
        self._log(level, message, request=request_id, cause=cause)

    def _log(self, level: int, message: str, **fields: object) -> None:
        who = {"robot": self._robot_id, "peer": self.caller.peer, "holder": self.caller.holder}
        log.log(level, "%s", message, extra=who | fields)
