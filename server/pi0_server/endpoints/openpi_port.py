"""openpi's websocket protocol, in front of the same streams that gRPC has."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator
from http import HTTPStatus
from typing import Any
from urllib.parse import urlsplit

import grpc
from websockets import CloseCode, ConnectionClosed, Request, Response, State
from websockets.asyncio.server import Server, ServerConnection, serve

from pi0_proto import policy_pb2 as pb
from pi0_server.access.tls import Tls
from pi0_server.endpoints import openpi_messages
from pi0_server.endpoints.service import PolicyService
from pi0_server.endpoints.stream import Caller, EndStream
from pi0_server.policies.policy import MAX_MESSAGE_BYTES

_QUICK_BYTES = 2**20  # a larger message is unpacked on another thread
_log = logging.getLogger("websockets.pi0")
_log.setLevel(logging.CRITICAL)  # it logs a traceback for each port scan and health check


class OpenpiEndpoint:
    def __init__(self, service: PolicyService) -> None:
        self._service = service

    async def listen(self, host: str, port: int, tls: Tls | None) -> Server:
        return await serve(
            self._serve_robot, host, port, process_request=self._answer_http, compression=None,
            max_size=MAX_MESSAGE_BYTES, max_queue=1, close_timeout=1, logger=_log,
            ssl=tls.for_asyncio() if tls else None,
        )  # fmt: skip

    def _answer_http(self, connection: ServerConnection, request: Request) -> Response | None:
        if request.path.partition("?")[0] == "/healthz":
            try:
                self._service.available_pipeline()
            except EndStream as end:
                return connection.respond(HTTPStatus.SERVICE_UNAVAILABLE, f"{end.details}\n")
            return connection.respond(HTTPStatus.OK, "OK\n")
        # Any web page may open a websocket to loopback.
        hosts = request.headers.get_all("Host")
        if any(
            urlsplit(origin).netloc not in hosts for origin in request.headers.get_all("Origin")
        ):
            return connection.respond(HTTPStatus.FORBIDDEN, "other sites' pages are not served\n")
        try:
            self._identify(connection)
        except EndStream as end:
            return connection.respond(HTTPStatus.UNAUTHORIZED, f"{end.details}\n")
        return None

    def _identify(self, connection: ServerConnection) -> Caller:
        sent = connection.request.headers.get_all("Authorization") if connection.request else []
        return self._service.identify(
            "{}:{}".format(*connection.remote_address), next(iter(sent), None)
        )

    async def _serve_robot(self, connection: ServerConnection) -> None:
        # openpi's client gives up on any refusal but a closed port, so it is kept waiting instead.
        waits = [
            asyncio.create_task(w) for w in (self._service.opened.wait(), connection.wait_closed())
        ]
        await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        for wait in waits:
            wait.cancel()
        if connection.state is State.CLOSED:
            return
        with contextlib.suppress(ConnectionClosed):
            try:
                await self._converse(connection)
            except EndStream as end:
                revoked = end.code == grpc.StatusCode.UNAUTHENTICATED
                code = CloseCode.POLICY_VIOLATION if revoked else CloseCode.TRY_AGAIN_LATER
                await connection.close(code, end.details)

    async def _converse(self, connection: ServerConnection) -> None:
        transforms = self._service.available_pipeline().policy.transforms
        answered = asyncio.Event()

        async def messages() -> AsyncIterator[Any]:
            """One at a time: replies carry no id, so they must keep their order."""
            await connection.send(openpi_messages.pack(transforms.recipe.openpi_metadata or {}))
            async for message in connection:
                answered.clear()
                yield message
                await answered.wait()

        async def parse(message: bytes) -> pb.InferRequest:
            if len(message) <= _QUICK_BYTES:
                return openpi_messages.read_observation(message, transforms)
            return await asyncio.to_thread(openpi_messages.read_observation, message, transforms)

        async def write(response: pb.InferResponse) -> None:
            is_chunk = response.HasField("chunk")
            await connection.send(
                openpi_messages.write_chunk(response.chunk) if is_chunk else response.error.message
            )
            answered.set()

        await self._service.serve_stream(self._identify(connection), messages(), write, parse)
