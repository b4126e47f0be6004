"""A Controller's requests on the wire: encoding them, timing them, and matching their replies."""

import math
import time
from collections import deque
from typing import NamedTuple

from pi0_client.control.action_buffer import Delay
from pi0_client.control.loop import Reply, Request
from pi0_client.control.options import Options
from pi0_client.errors import PolicyError
from pi0_client.link.compression import Compression
from pi0_client.link.connection import Connection, Heard
from pi0_client.recording.recorder import Track, make_repeatable
from pi0_client.wire.replies import Chunk, Description, read_chunk
from pi0_client.wire.requests import build_request, read_frames, set_leftover, set_randomness
from pi0_proto import policy_pb2 as pb

# One in the engine, one in its queue and one on the way. More would only fill a slow link.
_MOST_UNANSWERED = 3
_LONGEST_ALLOWANCE = 0.12  # taken off a deadline for the network, so that a stall jumps no queue
_STUCK_UPLOAD_SECONDS = 0.25  # a frozen replica on a clean link is left sooner than this
_SHORTEST_PERIOD = 0.5  # a robot that asks more often is judged as if it did not


class _Sent(NamedTuple):
    request: Request
    at: float
    size: int
    jpeg_quality: int | None
    period: float  # between this robot's requests
    number: int  # in the recording


class Sender:
    def __init__(self, options: Options, track: Track | None) -> None:
        self._options, self._track = options, track
        self._compression = Compression()
        self._unanswered: dict[int, _Sent] = {}
        self._network_seconds: deque[float] = deque([0.0], maxlen=10)
        self._reported_actions = self._reported_starved_ticks = 0

    @property
    def is_idle(self) -> bool:
        return not self._unanswered

    @property
    def has_capacity(self) -> bool:
        return len(self._unanswered) < _MOST_UNANSWERED

    @property
    def jpeg_quality(self) -> int | None:
        options = self._options
        return options.jpeg_quality or (
            self._compression.jpeg_quality if options.compress else None
        )

    def send(self, request: Request, connection: Connection) -> None:
        options, ticket, quality = self._options, request.ticket, self.jpeg_quality
        message = encode(request, connection.description, options, quality)
        message.report.starved_ticks = starved = (
            request.starved_ticks - self._reported_starved_ticks
        )
        message.report.ticks = ticket.executed - self._reported_actions + starved
        now = time.monotonic()
        if ticket.deadline is not None:
            allowance = min(max(self._network_seconds), _LONGEST_ALLOWANCE)
            message.deadline_ms = 1e3 * max(ticket.deadline - now - allowance, 0)
        if self._track:
            make_repeatable(message)
        size = connection.post(message)
        number = self._track.request(message, size) if self._track else 0
        self._reported_actions = ticket.executed
        self._reported_starved_ticks = request.starved_ticks
        period = options.steps_between_requests(connection.description) / options.hz
        # A robot that stops for each chunk loses nothing but time on a slow link.
        period = math.inf if options.stop_and_wait else max(period, _SHORTEST_PERIOD)
        self._unanswered[message.request_id] = _Sent(request, now, size, quality, period, number)

    def receive(self, heard: Heard) -> Reply | None:
        """None for a notice."""
        if (sent := self._unanswered.pop(heard.response.request_id, None)) is None:
            return None
        if self._track:
            self._track.response(sent.number, heard.response)
        ping = heard.connection.quickest_round_trip
        outcome: Chunk | PolicyError
        try:
            outcome = read_chunk(heard.response, heard.connection.description)
        except PolicyError as error:
            outcome = error
        else:
            on_the_link = heard.at - sent.at - outcome.timings.total_ms / 1e3
            self._network_seconds.append(on_the_link)
            self._record_upload(sent, on_the_link, ping)
        return Reply(sent.request, outcome, Delay(heard.at - sent.request.ticket.issued_at, ping))

    def abandon(self, reason: PolicyError, now: float, was_silent: bool = False) -> list[Reply]:
        """The connection is gone, and its requests will get no answer."""
        abandoned, self._unanswered = self._unanswered.values(), {}
        for sent in abandoned:
            if was_silent and now - sent.at > _STUCK_UPLOAD_SECONDS:
                self._record_upload(sent, now - sent.at)
        return [Reply(sent.request, reason) for sent in abandoned]

    def _record_upload(self, sent: _Sent, seconds: float, ping: float = 0) -> None:
        self._compression.record(sent.jpeg_quality, sent.size, seconds, ping, sent.period)


def encode(
    request: Request, description: Description, options: Options, jpeg_quality: int | None
) -> pb.InferRequest:
    ticket = request.ticket
    message = build_request(
        description, read_frames(request.frames), ticket.state, request.prompt,
        bgr=options.bgr, jpeg_quality=jpeg_quality,
    )  # fmt: skip
    if options.rtc and len(ticket.leftover):
        set_leftover(message, ticket.leftover, ticket.delay_steps)
    set_randomness(message, None, request.seed)
    return message
