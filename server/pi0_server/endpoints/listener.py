"""Accepting connections on any port, with a bound on their number and their time.

A connection that carries no robot's stream is a guest: it has shown no token, or needs none.
"""

import asyncio
import contextlib
import errno
import os
import resource
import socket
import ssl
import time
from collections.abc import Callable, Coroutine
from typing import cast

MAX_GUESTS = 256  # on each port
GUEST_SECONDS = 10.0  # with nothing answered
_EVICTION_SECONDS = 0.5  # a guest has at least this long, so that a crowd of robots gets in
_CLOSING_SECONDS = 1.0
_SWEEP_SECONDS = 0.5
_WANTED_DESCRIPTORS = 8192


class Connection(asyncio.Protocol):
    """What the ports have in common. A subclass speaks its protocol in `receive`."""

    transport: asyncio.Transport
    peer: str

    def __init__(self) -> None:
        self.guest_since: float | None = time.monotonic()
        self.heard_at = self.answered_at = time.monotonic()
        self.is_closing = False
        self.can_write = asyncio.Event()
        self.can_write.set()
        self.lost: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def receive(self, data: bytes) -> None:
        raise NotImplementedError

    def keep_alive(self, now: float) -> None:
        """Called about twice a second."""

    def wants_data(self) -> bool:
        return True

    def close(self) -> None:
        """What the peer still sends is read and dropped: a reset would lose our last words."""
        if self.is_closing:
            return
        self.is_closing = True
        self.update_reading()
        if self.transport.can_write_eof():
            with contextlib.suppress(OSError):  # the peer has just hung up
                self.transport.write_eof()
        else:
            self.transport.close()
        asyncio.get_running_loop().call_later(_CLOSING_SECONDS, self.transport.abort)

    def run_while_open(self, work: Coroutine[None, None, None]) -> None:
        task = asyncio.create_task(work)
        self.lost.add_done_callback(lambda _: task.cancel())

    def send(self, data: bytes) -> None:
        if data and not self.is_closing and not self.transport.is_closing():
            self.transport.write(data)

    def update_reading(self) -> None:
        if self.transport.is_closing():
            return
        # A peer that does not read is not read either, or our answers would pile up.
        if self.is_closing or (self.can_write.is_set() and self.wants_data()):
            self.transport.resume_reading()
        else:
            self.transport.pause_reading()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        host, port, *_ = transport.get_extra_info("peername") or ("unknown", 0)
        self.peer = f"{host.removeprefix('::ffff:')}:{port}"

    def data_received(self, data: bytes) -> None:
        self.heard_at = time.monotonic()
        if not self.is_closing:
            self.receive(data)

    def connection_lost(self, error: Exception | None) -> None:
        self.is_closing = True
        if not self.lost.done():
            self.lost.set_result(None)

    def pause_writing(self) -> None:
        self.can_write.clear()
        self.update_reading()

    def resume_writing(self) -> None:
        self.can_write.set()
        self.update_reading()


class Listener:
    """Raises OSError if it cannot bind. `tls` is asked anew for each connection."""

    def __init__(
        self,
        host: str,
        port: int,
        new_connection: Callable[[], Connection],
        tls: Callable[[], ssl.SSLContext] | None = None,
    ) -> None:
        self._new_connection, self._tls = new_connection, tls
        self._max_guests = min(MAX_GUESTS, _raise_descriptor_limit() // 8)
        self._sockets = _bind(host, port)
        self.port: int = self._sockets[0].getsockname()[1]
        self._open: set[Connection] = set()  # those that are past their TLS handshake
        self._tasks: dict[Connection, asyncio.Task[None]] = {}
        self._loops = [asyncio.create_task(self._accept(each)) for each in self._sockets]
        self._loops.append(asyncio.create_task(self._sweep()))

    async def close(self) -> None:
        for task in self._loops:
            task.cancel()
        await asyncio.wait(self._loops)
        for listening in self._sockets:
            listening.close()
        for connection in self._open:
            connection.close()
        if tasks := list(self._tasks.values()):
            await asyncio.wait(tasks, timeout=0.05)
        for task in tasks:
            task.cancel()

    async def _accept(self, listening: socket.socket) -> None:
        while True:
            try:
                accepted, _ = await asyncio.get_running_loop().sock_accept(listening)
            except OSError:  # no descriptor is free, or the peer has already gone
                await asyncio.sleep(0.02)
                continue
            await self._make_room_for_a_guest()
            connection = self._new_connection()
            self._tasks[connection] = asyncio.create_task(self._serve(accepted, connection))

    async def _make_room_for_a_guest(self) -> None:
        """The oldest one goes, so slow callers cannot keep a robot or a probe out."""
        while True:
            guests = {c: c.guest_since for c in self._tasks if c.guest_since is not None}
            if len(guests) < self._max_guests:
                return
            oldest = min(guests, key=guests.__getitem__)
            if time.monotonic() < guests[oldest] + _EVICTION_SECONDS:
                await asyncio.sleep(0.01)
            else:
                self._tasks.pop(oldest).cancel()

    async def _serve(self, accepted: socket.socket, connection: Connection) -> None:
        try:
            with contextlib.suppress(OSError):  # such as a failed handshake
                accepted.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                transport, _ = await asyncio.get_running_loop().connect_accepted_socket(
                    lambda: connection,
                    accepted,
                    ssl=self._tls() if self._tls else None,
                    ssl_handshake_timeout=GUEST_SECONDS if self._tls else None,
                )
                self._open.add(connection)
                try:
                    await asyncio.shield(connection.lost)
                finally:
                    transport.abort()
        finally:
            self._open.discard(connection)
            self._tasks.pop(connection, None)

    async def _sweep(self) -> None:
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            now = time.monotonic()
            for connection in [c for c in self._open if not c.is_closing]:
                connection.keep_alive(now)
                since = connection.guest_since
                if since is not None and now > max(since, connection.answered_at) + GUEST_SECONDS:
                    connection.close()


def _bind(host: str, port: int) -> list[socket.socket]:
    """Every address that the name has here. No child process inherits them."""
    if host in ("0.0.0.0", "::") and socket.has_dualstack_ipv6():
        sockets = [
            socket.create_server(
                ("::", port), family=socket.AF_INET6, backlog=socket.SOMAXCONN, dualstack_ipv6=True
            )
        ]
    else:
        sockets, absent = [], (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT)
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
        for family, address in dict.fromkeys((entry[0], entry[4][0]) for entry in found):
            try:
                sockets.append(
                    socket.create_server((address, port), family=family, backlog=socket.SOMAXCONN)
                )
            except OSError as error:
                if error.errno not in absent:
                    raise
            else:
                port = sockets[0].getsockname()[1]
        if not sockets:
            raise OSError(errno.EADDRNOTAVAIL, os.strerror(errno.EADDRNOTAVAIL))
    for listening in sockets:
        listening.setblocking(False)
    return sockets


def _raise_descriptor_limit() -> int:
    """The usual soft limit of 1,024 is less than the streams alone may take."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    allowed = _WANTED_DESCRIPTORS if hard == resource.RLIM_INFINITY else hard
    soft = max(soft, min(_WANTED_DESCRIPTORS, allowed))
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    return soft
