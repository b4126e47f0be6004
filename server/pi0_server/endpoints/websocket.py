"""One websocket, on the websockets library's parser, read only as far as the budget allows."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable, Coroutine
from http import HTTPStatus

from websockets import CloseCode, Frame, Opcode, Request, ServerProtocol, State

from pi0_server.endpoints.budget import OWN_BYTES, STEP_BYTES, Loan, in_time
from pi0_server.endpoints.listener import Connection
from pi0_server.policies.policy import MAX_MESSAGE_BYTES

_MAX_HANDSHAKE_BYTES = 2**15
_OBJECT_BYTES = 64  # what even an empty message takes
_PING_SECONDS, _SILENT_SECONDS = 20.0, 40.0
_log = logging.getLogger("websockets.pi0")
_log.setLevel(logging.CRITICAL)  # it logs a traceback for each port scan

Serve = Callable[["WebSocket", Request], Coroutine[None, None, None]]


class WebSocket(Connection):
    """`serve` gets the HTTP request, and is cancelled when the connection ends."""

    def __init__(self, serve: Serve) -> None:
        super().__init__()
        self._serve = serve
        self._protocol = ServerProtocol(max_size=MAX_MESSAGE_BYTES, logger=_log)
        self._handshake_bytes = 0
        self._fragments = bytearray()
        self._messages: deque[bytes | bytearray] = deque()
        self._message_bytes = 0
        self._room = OWN_BYTES
        self._readable = asyncio.Event()  # a message has come, or the room is used up
        self._pinged_at = 0.0

    def accept(self, request: Request) -> bool:
        if self.is_closing:
            return False
        self._protocol.send_response(self._protocol.accept(request))
        self._flush()
        self.guest_since = self.guest_since if self.is_closing else None
        return not self.is_closing

    def reply_over_http(self, status: HTTPStatus, text: str) -> None:
        if not self.is_closing:
            self._protocol.send_response(self._protocol.reject(status, f"{text}\n"))
            self._flush()

    async def read(self, loan: Loan) -> bytes | bytearray:
        await self._wait_until_readable()
        if not self._messages:
            await in_time(self._wait_for_a_large_message(loan))
        message = self._messages.popleft()
        self._message_bytes -= len(message) + _OBJECT_BYTES
        self.update_reading()
        return message

    async def write(self, message: bytes | str) -> None:
        await self.can_write.wait()
        if self._protocol.state is State.OPEN:
            if isinstance(message, str):
                self._protocol.send_text(message.encode())
            else:
                self._protocol.send_binary(message)
            self._flush()

    def close(self, code: CloseCode = CloseCode.GOING_AWAY, reason: str = "") -> None:
        if self._protocol.state is State.OPEN:
            self._protocol.send_close(code, reason)
            self.send(b"".join(self._protocol.data_to_send()))
        self._discard_unread()
        if self.guest_since is None:
            self.guest_since = time.monotonic()
        super().close()

    def connection_lost(self, error: Exception | None) -> None:
        super().connection_lost(error)
        self._discard_unread()

    def keep_alive(self, now: float) -> None:
        if not self.wants_data():  # then the silence is our own doing
            self.heard_at = now
        if now > self.heard_at + _SILENT_SECONDS:
            self.close()
        elif now > max(self.heard_at, self._pinged_at) + _PING_SECONDS:
            self._pinged_at = now
            if self._protocol.state is State.OPEN:
                self._protocol.send_ping(b"")
                self._flush()

    def wants_data(self) -> bool:
        return self._unread_bytes < self._room

    def receive(self, data: bytes) -> None:
        if self._protocol.state is State.CONNECTING:
            self._handshake_bytes += len(data)
            if self._handshake_bytes > _MAX_HANDSHAKE_BYTES:
                return self.close()
        self._protocol.receive_data(data)
        for event in self._protocol.events_received():
            if isinstance(event, Request):
                self.run_while_open(self._serve(self, event))
            elif isinstance(event, Frame) and event.opcode < Opcode.CLOSE:
                self._add(event)
        self._flush()
        if not self.wants_data():
            self._readable.set()
            self.update_reading()

    @property
    def _unread_bytes(self) -> int:
        return len(self._protocol.reader.buffer) + len(self._fragments) + self._message_bytes

    def _add(self, frame: Frame) -> None:
        message, frame.data = frame.data, b""  # the parser keeps its last frame
        assert isinstance(message, bytes | bytearray)
        if self._fragments or not frame.fin:
            self._fragments += message
            message = self._fragments
        if frame.fin:
            self._messages.append(message)
            self._message_bytes += len(message) + _OBJECT_BYTES
            self._fragments, self._room = bytearray(), OWN_BYTES
            self._readable.set()

    async def _wait_until_readable(self) -> None:
        while not self._messages and self.wants_data():
            self._readable.clear()
            await self._readable.wait()

    async def _wait_for_a_large_message(self, loan: Loan) -> None:
        while not self._messages:
            room = self._unread_bytes + min(self._unread_bytes, STEP_BYTES)
            await loan.raise_to(room)
            self._room = room
            self.update_reading()
            await self._wait_until_readable()

    def _discard_unread(self) -> None:
        self._protocol.reader.discard()
        self._messages.clear()
        self._fragments, self._message_bytes = bytearray(), 0

    def _flush(self) -> None:
        for data in self._protocol.data_to_send():
            if data:
                self.send(data)
            else:  # the library's sign that it has no more to say
                self.close()
