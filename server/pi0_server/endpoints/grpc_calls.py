"""gRPC's calls, on the h2 library's HTTP/2.

grpcio's server reads a whole message before it lets Python see the call's token or the message's
size, and can crash when its certificate changes. Here a call is judged by its headers, and a
sender gets flow-control credit only for bytes that the server has room for.
"""

import asyncio
import contextlib
import logging
import struct
import time
import zlib
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple
from urllib.parse import quote

import h2.events
from google.protobuf.message import DecodeError, Message
from grpc import StatusCode
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.exceptions import H2Error
from h2.settings import SettingCodes, Settings

from pi0_server.endpoints.budget import OWN_BYTES, STEP_BYTES, Loan, in_time
from pi0_server.endpoints.limits import EndStream
from pi0_server.endpoints.listener import Connection
from pi0_server.policies.policy import MAX_MESSAGE_BYTES, MAX_STREAMS

log = logging.getLogger(__name__)

SMALL_BYTES = 4096  # the limit on a message of any call but a robot's stream
_MAX_WITHOUT_TOKEN = 16  # calls at once, on one connection
# A robot that vanishes without a word gives up its place after the second of these.
_PING_SECONDS, _SILENT_SECONDS = 5.0, 15.0
_PREFIX = struct.Struct(">?I")  # of each message: whether it is compressed, and its length
_LEAST_CREDIT = 2**15  # less is not worth a packet
_LARGEST_WINDOW = 2**31 - 1
_HEADERS = [
    (":status", "200"),
    ("content-type", "application/grpc"),
    ("grpc-accept-encoding", "identity,deflate,gzip"),
]


class Handler(NamedTuple):
    serve: Callable[["Call"], Awaitable[None]]
    has_token: bool = False  # or the server asks for none
    is_robot: bool = False  # its messages may be large, and its connection is no guest


# From a call's path, peer and Authorization header. It refuses the call by raising EndStream.
Route = Callable[[str, str, str | None], Handler]


class _Http2(H2Connection):
    MAX_CLOSED_STREAMS = 2 * MAX_STREAMS  # that it remembers

    def _receive_goaway_frame(self, frame: object) -> tuple[list[Any], list[Any]]:
        """h2 would send no more. But a client may say this while it waits for its last calls."""
        return [], []


class GrpcConnection(Connection):
    def __init__(self, route: Route) -> None:
        super().__init__()
        self._route = route
        self.http2 = _Http2(H2Configuration(client_side=False))
        self._calls: dict[int, Call] = {}
        self._calls_without_token: set[int] = set()
        self._robots = 0
        self._pinged_at = 0.0
        # h2 checks a frame's length only once it has all of it.
        self._unparsed_bytes, self._max_unparsed_bytes = 0, OWN_BYTES // 2

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        settings = {
            SettingCodes.MAX_CONCURRENT_STREAMS: 2 * MAX_STREAMS,  # refuse them, not queue them
            SettingCodes.MAX_FRAME_SIZE: OWN_BYTES,  # each frame costs time in Python
            SettingCodes.MAX_HEADER_LIST_SIZE: self.http2.DEFAULT_MAX_HEADER_LIST_SIZE,
        }
        self.http2.local_settings = Settings(client=False, initial_values=settings)
        self.http2.max_inbound_frame_size = OWN_BYTES
        self.http2.initiate_connection()
        self._open_the_window()
        self.flush()

    def connection_lost(self, error: Exception | None) -> None:
        super().connection_lost(error)
        self._cancel_calls()

    def close(self) -> None:
        self.http2.close_connection()
        self.flush()
        super().close()
        self._cancel_calls()

    def keep_alive(self, now: float) -> None:
        if any(call.has_answered for call in self._calls.values()):  # such as a health watch
            self.answered_at = now
        if now > self.heard_at + _SILENT_SECONDS:
            self.close()
        elif now > max(self.heard_at, self._pinged_at) + _PING_SECONDS:
            self._pinged_at = now
            self.http2.ping(bytes(8))
            self.flush()

    def flush(self) -> None:
        self.send(self.http2.data_to_send())

    def receive(self, data: bytes) -> None:
        try:
            events = self.http2.receive_data(data)
            for event in events:
                self._handle(event)
            self._open_the_window()
        except H2Error:
            return self.close()
        self._unparsed_bytes = 0 if events else self._unparsed_bytes + len(data)
        if self._unparsed_bytes > self._max_unparsed_bytes:
            self.close()
        self.flush()

    def _handle(self, event: h2.events.Event) -> None:
        call = self._calls.get(getattr(event, "stream_id", 0))
        match event:
            case h2.events.DataReceived() if call:
                call.add(event.data)
            case h2.events.StreamEnded() if call:
                call.add(b"", is_last=True)
            case h2.events.StreamReset() if call:
                call.task.cancel()
            case h2.events.RequestReceived():
                self._start(event.stream_id, dict(reversed(event.headers)))
            case h2.events.WindowUpdated() | h2.events.RemoteSettingsChanged():
                for each in [call] if call else self._calls.values():
                    each.may_send_more.set()

    def _start(self, stream_id: int, headers: dict[bytes, bytes]) -> None:
        path, authorization = headers.get(b":path", b""), headers.get(b"authorization")
        try:
            handler = self._route(
                path.decode("latin-1"),
                self.peer,
                authorization.decode("latin-1") if authorization else None,
            )
            if not handler.has_token and len(self._calls_without_token) >= _MAX_WITHOUT_TOKEN:
                raise EndStream(StatusCode.RESOURCE_EXHAUSTED, "too many calls with no token")
        except EndStream as refusal:
            return self.finish(stream_id, refusal, has_answered=False)
        call = self._calls[stream_id] = Call(self, stream_id, handler)
        call.task.add_done_callback(lambda _: self._forget(stream_id))
        if not handler.has_token:
            self._calls_without_token.add(stream_id)
        if handler.is_robot:
            self._robots += 1
            self.guest_since, self._max_unparsed_bytes = None, 2 * STEP_BYTES

    def finish(self, stream_id: int, status: EndStream, has_answered: bool) -> None:
        trailers = [
            ("grpc-status", str(status.code.value[0])),
            ("grpc-message", quote(status.details, safe=" ")),
        ]
        with contextlib.suppress(H2Error):  # the client may have closed its side, or all of it
            headers = trailers if has_answered else _HEADERS + trailers
            self.http2.send_headers(stream_id, headers, end_stream=True)
            self.http2.reset_stream(stream_id)  # with no error: it need send no more
        self.flush()

    def _forget(self, stream_id: int) -> None:
        call = self._calls.pop(stream_id)
        call.discard_unread()
        self._calls_without_token.discard(stream_id)
        if call.has_answered:
            self.answered_at = time.monotonic()
        if call.is_robot:
            self._robots -= 1
            self.guest_since = None if self._robots else time.monotonic()

    def _cancel_calls(self) -> None:
        for call in self._calls.values():
            call.task.cancel()

    def _open_the_window(self) -> None:
        """The connection's. Each call's own window is what holds a sender back."""
        if (window := self.http2.inbound_flow_control_window) < _LARGEST_WINDOW // 2:
            self.http2.increment_flow_control_window(_LARGEST_WINDOW - window)


class Call:
    def __init__(self, connection: GrpcConnection, stream_id: int, handler: Handler) -> None:
        self._connection, self._http2, self._id = connection, connection.http2, stream_id
        self.is_robot = handler.is_robot
        self._max_message_bytes = MAX_MESSAGE_BYTES if self.is_robot else SMALL_BYTES
        self._own_bytes = OWN_BYTES if self.is_robot else 2 * SMALL_BYTES
        self._unread, self._has_all = bytearray(), False
        self._arrival, self.may_send_more = asyncio.Event(), asyncio.Event()
        self.has_answered = False
        self.task = asyncio.create_task(self._run(handler))

    def add(self, data: bytes, is_last: bool = False) -> None:
        if self.is_robot or len(self._unread) + len(data) <= self._own_bytes:
            self._unread += data
            self._has_all = is_last
            self._arrival.set()
        elif self.task.cancel():  # HTTP/2 starts each call with more credit than we would give
            self._connection.finish(self._id, self._too_large(), self.has_answered)

    def discard_unread(self) -> None:
        self._unread = bytearray()

    async def read(self, loan: Loan | None = None) -> bytes | bytearray | None:
        """The next message, or None after the last. A robot's stream needs `loan`."""
        if not await self._wait_for(_PREFIX.size):
            return None
        is_compressed, length = _PREFIX.unpack_from(self._unread)
        if length > self._max_message_bytes:
            raise self._too_large()
        end = _PREFIX.size + length
        is_large = end > self._own_bytes
        if not await (in_time(self._wait_for(end, loan)) if is_large else self._wait_for(end)):
            raise EndStream(StatusCode.INTERNAL, "the call ended within a message")
        if len(self._unread) < 2 * end:  # copy whichever part is the shorter
            message, self._unread = self._unread, self._unread[end:]
            del message[end:]
        else:
            message = self._unread[:end]
            del self._unread[:end]
        del message[: _PREFIX.size]
        return await in_time(self._inflate(message, loan)) if is_compressed else message

    async def write(self, response: Message) -> None:
        message = response.SerializeToString()
        unsent = _PREFIX.pack(False, len(message)) + message
        await self._connection.can_write.wait()
        if not self.has_answered:
            self.has_answered = True
            self._http2.send_headers(self._id, _HEADERS)
        while unsent:
            window = self._http2.local_flow_control_window(self._id)
            if (size := min(window, self._http2.max_outbound_frame_size)) > 0:
                self._http2.send_data(self._id, unsent[:size])
                unsent = unsent[size:]
            else:
                self._connection.flush()
                self.may_send_more.clear()
                await self.may_send_more.wait()
        self._connection.flush()

    async def _run(self, handler: Handler) -> None:
        status = EndStream(StatusCode.OK, "")
        try:
            await handler.serve(self)
        except EndStream as end:
            status = EndStream(end.code, end.details)  # without the frames that hold its messages
        except DecodeError:
            status = EndStream(StatusCode.INTERNAL, "the message is not what this method takes")
        except H2Error:  # the client has just reset it
            return
        except Exception:
            log.exception("a call failed")
            status = EndStream(StatusCode.INTERNAL, "the server failed; see its log")
        self._connection.finish(self._id, status, self.has_answered)

    async def _wait_for(self, size: int, loan: Loan | None = None) -> bool:
        """Give the sender credit until `size` bytes are unread. False if it ends before that."""
        while len(self._unread) < size and not self._has_all:
            self._arrival.clear()
            room = self._own_bytes
            if loan:
                room = min(size, len(self._unread) + STEP_BYTES)
                await loan.raise_to(room)
            promised = len(self._unread) + self._http2.remote_flow_control_window(self._id)
            if room - promised >= (1 if promised < size else _LEAST_CREDIT):
                self._http2.increment_flow_control_window(room - promised, self._id)
                self._connection.flush()
            await self._arrival.wait()
        return len(self._unread) >= size

    async def _inflate(self, compressed: bytes | bytearray, loan: Loan | None) -> bytearray:
        """Step by step, since nothing tells its size beforehand."""
        inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)  # gzip or deflate, by its header
        inflated, room = bytearray(), self._own_bytes
        while True:
            try:
                inflated += await asyncio.to_thread(
                    inflater.decompress, compressed, room - len(inflated)
                )
            except zlib.error:
                raise EndStream(
                    StatusCode.UNIMPLEMENTED, "only gzip and deflate are read"
                ) from None
            if len(inflated) > self._max_message_bytes:
                raise self._too_large()
            if inflater.eof:
                return inflated
            if len(inflated) < room:
                raise EndStream(StatusCode.INTERNAL, "a compressed message is cut short")
            compressed = inflater.unconsumed_tail
            room = min(room + STEP_BYTES, self._max_message_bytes + 1)
            if loan:
                await loan.raise_to(room)

    def _too_large(self) -> EndStream:
        details = f"a message is larger than the limit of {self._max_message_bytes} bytes"
        return EndStream(StatusCode.RESOURCE_EXHAUSTED, details)
