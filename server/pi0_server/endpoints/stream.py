"""One robot's stream: reading its requests in order, and writing exactly one response to each."""

import asyncio
import itertools
import logging
import math
import time
from collections.abc import Awaitable, Callable, Collection

import grpc

from pi0_client.recording.entries import Source
from pi0_client.recording.recorder import Recorder, Track, make_repeatable
from pi0_model.errors import ObservationError
from pi0_proto import policy_pb2 as pb
from pi0_server.batching.dispatcher import NoLongerFits
from pi0_server.catalog.catalog import Catalog
from pi0_server.endpoints.budget import Budget, Loan
from pi0_server.endpoints.caller import Caller
from pi0_server.endpoints.heartbeat import Heartbeat
from pi0_server.endpoints.limits import EndStream, RateLimit
from pi0_server.endpoints.member import Member
from pi0_server.fleet.roster import Presence, Roster
from pi0_server.monitoring.logs import RobotLog
from pi0_server.policies.inputs import Incoming
from pi0_server.policies.pipeline import Pipeline, Robot
from pi0_server.policies.policy import MAX_REQUESTS_PER_SECOND
from pi0_server.policies.version import Version

# Past this many unwritten responses the stream is not read, so a slow reader holds up only itself.
_MAX_UNWRITTEN = 8
_WAS_HELD = "an operator held this robot while its request waited; send a new observation"
_stream_numbers = itertools.count(1)

Read = Callable[[Loan], Awaitable[bytes | bytearray | None]]  # None after the last message
Parse = Callable[[bytes | bytearray], Incoming]
Write = Callable[[pb.InferResponse], Awaitable[None]]


class RobotStream:
    def __init__(
        self, pipeline: Pipeline, catalog: Catalog, budget: Budget, roster: Roster,
        recorder: Recorder | None, streams: Collection["RobotStream"], caller: Caller, parse: Parse,
    ) -> None:  # fmt: skip
        self._pipeline, self._budget, self.caller, self._parse = pipeline, budget, caller, parse
        self._pool = budget.for_others
        name = f"stream-{next(_stream_numbers)}"  # until it joins under its own
        self._robot = Robot(RobotLog(name, caller.peer, caller.holder))
        self._rate = RateLimit(MAX_REQUESTS_PER_SECOND)
        self._ending: EndStream | None = None
        self._answering: set[asyncio.Task[None]] = set()
        self._outgoing: asyncio.Queue[pb.InferResponse | EndStream | None] = asyncio.Queue()
        self._unwritten = asyncio.Semaphore(_MAX_UNWRITTEN)
        self._unanswered = 0
        self._heartbeat = Heartbeat()
        self._draining = False
        self._roster, self.presence = roster, Presence(caller.name, caller.peer, time.monotonic())
        self.member = Member(pipeline, catalog, roster, self._robot, self.presence)
        self._recorder, self._streams = recorder, streams
        self._holds = 0  # how many have begun while this stream was open
        self._unanswered_until_resumed: list[int] = []  # the requests' ids

    @property
    def is_idle(self) -> bool:
        return not (self._unanswered or self._ending)

    @property
    def _hold_reason(self) -> str | None:
        return self._roster.holds.reason_for(self.presence.name)

    @property
    def _track(self) -> Track | None:
        if self._recorder is None:
            return None
        version = self.member.version
        hz = version.policy.description.control_hz if version else 0
        return Track(self._recorder, Source(self.presence.name, hz))

    async def serve(self, read: Read, write: Write) -> None:
        reading = asyncio.create_task(self._read(read))
        reading.add_done_callback(lambda _: self._outgoing.put_nowait(None))
        try:
            while (response := await self._outgoing.get()) is not None:
                if self._ending:
                    raise self._ending
                if isinstance(response, EndStream):
                    raise response
                await write(response)
                if not response.notice:
                    self._pipeline.metrics.count(response, self.member.metrics)
                    self._unwritten.release()
            await reading
        finally:
            if reading.done() and not reading.cancelled():
                reading.exception()  # or asyncio would log how a stream that is over anyway broke
            for task in (reading, *self._answering):
                task.cancel()
            self._heartbeat.stop()
            self._leave()

    def end(self, reason: EndStream) -> None:
        """Ahead of any response that has not left yet."""
        self._ending = reason
        self._outgoing.put_nowait(reason)
        self._robot.log.write(logging.WARNING, f"ending a stream: {reason.details}")

    def drain(self) -> None:
        """A robot that has joined is told to move. Any other stream ends once it is idle."""
        self._draining = True
        if self.member.has_joined:
            self._outgoing.put_nowait(pb.InferResponse(notice=pb.NOTICE_DRAINING))
        elif not self._unanswered:
            self._outgoing.put_nowait(EndStream(grpc.StatusCode.UNAVAILABLE, "it is shutting down"))

    def review(self, now: float) -> None:
        """Tell the robot of an update, and end the stream if it has lost its version."""
        if notice := self.member.notice_of_update(now):
            self._outgoing.put_nowait(notice)
        self.member.check_expiry(now)
        if self.member.eviction and not self._answering and not self.member.has_left:
            self._leave()  # now, since a client that reads nothing must not keep the version
            self._outgoing.put_nowait(self.member.eviction)

    def pass_on_order(self) -> None:
        """An operator has just held or resumed this robot."""
        presence, reason = self.presence, self._hold_reason
        self._holds += reason is not None
        self._record("hold" if reason else "resume", reason or "")
        if presence.sends_status:
            presence.orders += 1
            order = pb.Order(number=presence.orders, hold=reason is not None, reason=reason or "")
            self._outgoing.put_nowait(pb.InferResponse(notice=pb.NOTICE_ORDER, order=order))
        while reason is None and self._unanswered_until_resumed:
            self._respond_held(self._unanswered_until_resumed.pop(0))

    async def _read(self, read: Read) -> None:
        while True:
            await self._unwritten.acquire()
            with Loan(self._pool) as loan:
                may_read_on = self._start_answering(await read(loan))
                if may_read_on is None:
                    break
                await may_read_on.wait()
            if pause := self._pipeline.pause_before_reading(self._robot):
                await asyncio.sleep(pause)
        for _ in range(_MAX_UNWRITTEN - 1):  # the client has said all; let its answers go out
            await self._unwritten.acquire()

    def _start_answering(self, message: bytes | bytearray | None) -> asyncio.Event | None:
        """Nothing keeps `message` after this. The event is set once its frames are freed too."""
        if message is None:
            return None
        arrived, may_read_on, request_id = time.monotonic(), asyncio.Event(), 0
        if self.member.eviction:  # the stream's end is this message's answer
            may_read_on.set()
            return may_read_on
        self._unanswered += 1
        if self.member.has_joined:
            self._heartbeat.start(self._beat)
        self.presence.heard_at = arrived
        try:
            incoming = self._parse(message)
            request, request_id = incoming.request, incoming.request.request_id
            self._rate.take(arrived)
            self._take_report(request.report)
            if request.HasField("status"):
                self._take_status(request.status)
            elif request.HasField("episode"):
                self.member.count_episode(request.episode)
                self._respond(pb.InferResponse(request_id=request_id, counted=pb.Counted()))
            elif request.HasField("join"):
                self._join(request)
            else:
                version = self.member.version_for(request)
                self._roster.add(self.presence)
                if self._hold_reason is None or self._is_replay(incoming):
                    task = asyncio.create_task(
                        self._answer(incoming, version, len(message), arrived, may_read_on.set)
                    )
                    self._answering.add(task)
                    task.add_done_callback(self._answering.discard)
                    return may_read_on
                self._respond_held(request_id)
        except EndStream as end:
            self._respond(EndStream(end.code, end.details))  # without the frames that it refers to
        except Exception as error:
            self._respond(self._pipeline.refusal(error, self._robot, request_id))
        may_read_on.set()
        return may_read_on

    async def _answer(
        self, incoming: Incoming, version: Version, size: int, arrived: float,
        read_on: Callable[[], None],
    ) -> None:  # fmt: skip
        holds, is_replay, number = self._holds, self._is_replay(incoming), None
        if track := None if is_replay else self._track:
            make_repeatable(incoming.request)
            served_by = pb.Choice(policy=version.name, fingerprint=version.policy.fingerprint)
            incoming.request.choice.CopyFrom(served_by)

        def on_queued() -> None:  # so its frames are valid
            nonlocal number
            if track:
                number = track.request(incoming.request, size, incoming.arrays)
            read_on()

        try:
            response = await self._pipeline.answer(
                incoming, self._robot, version, arrived, on_queued
            )
            if not is_replay and (self._holds != holds or self._hold_reason is not None):
                return self._respond_held(response.request_id)
            self._respond(response)
            if track and number is not None:
                track.response(number, response)
            elif track:
                track.event("error", response.error.message)
        except NoLongerFits:
            details = "it is full: this robot's unused place went to another"
            self._respond(self.member.no_room(details))
        finally:
            incoming.drop_frames()
            read_on()

    def _is_replay(self, incoming: Incoming) -> bool:
        return incoming.request.replay and self.caller.is_operator

    def _record(self, kind: str, text: str = "") -> None:
        if track := self._track:
            track.event(kind, text)

    def _take_report(self, report: pb.Report) -> None:
        self._pipeline.metrics.add_report(report, self.member.metrics)
        if 0 < report.round_trip_ms < math.inf:
            self.presence.round_trip_ms = report.round_trip_ms

    def _take_status(self, status: pb.Status) -> None:
        if not self.presence.sends_status:
            raise ObservationError("a status needs a join with a name first")
        self._roster.hear_status(self.presence, status)
        self._respond(EndStream(grpc.StatusCode.OK, "") if status.leaving else None)

    def _respond_held(self, request_id: int) -> None:
        reason = self._hold_reason
        if self.presence.sends_status or not self.member.has_joined:
            error = pb.Error(code=pb.ERROR_CODE_HELD, message=reason or _WAS_HELD)
            self._respond(pb.InferResponse(request_id=request_id, error=error))
        # A controller that knows of no holds would take an error for a fault, and fail over.
        elif reason is None:
            self._respond(pb.InferResponse(request_id=request_id, superseded=pb.Superseded()))
        else:
            self._unanswered_until_resumed.append(request_id)

    def _join(self, request: pb.InferRequest) -> None:
        if self.member.has_joined:
            raise ObservationError("this stream has joined already")
        if self._draining:
            raise EndStream(grpc.StatusCode.UNAVAILABLE, "it is shutting down")
        if (joined := self.member.join(request)) is None:
            robot_id = request.join.between_episodes and request.join.robot_id
            for stream in self._streams:
                if stream.presence.id == robot_id:
                    stream.member.give_up_old_place()
                    stream.review(time.monotonic())
            raise self.member.no_room("it is full: with one more robot, some would be late")
        if request.join.requests_per_second:
            self._pool = self._budget.for_robots
        if self._hold_reason is not None:
            self.pass_on_order()
        self._record("join", self.caller.peer)
        self._respond(pb.InferResponse(request_id=request.request_id, joined=joined))
        self.review(time.monotonic())

    def _leave(self) -> None:
        had_joined = self.member.has_joined
        self.member.leave()
        if had_joined:
            self._record("disconnect" if self.presence.is_lost else "leave")

    def _respond(self, response: pb.InferResponse | EndStream | None) -> None:
        self._unanswered -= 1
        if response is None:  # a status gets none
            self._unwritten.release()
        else:
            self._outgoing.put_nowait(response)
        if not self._unanswered:
            self._heartbeat.stop()
        if self._draining and not self.member.has_joined:
            self.drain()

    def _beat(self) -> None:
        if self._outgoing.empty() and not self._pipeline.dispatcher.watchdog.is_stuck:
            self._outgoing.put_nowait(pb.InferResponse(notice=pb.NOTICE_WORKING))
