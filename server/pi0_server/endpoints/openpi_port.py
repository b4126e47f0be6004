"""openpi's websocket protocol, in front of the same streams that gRPC has."""

import asyncio
from http import HTTPStatus
from urllib.parse import parse_qs, unquote

from grpc import StatusCode
from websockets import CloseCode, Request

from pi0_proto import policy_pb2 as pb
from pi0_server.endpoints import openpi_messages
from pi0_server.endpoints.budget import Loan
from pi0_server.endpoints.caller import Caller
from pi0_server.endpoints.limits import EndStream
from pi0_server.endpoints.service import PolicyService
from pi0_server.endpoints.websocket import WebSocket
from pi0_server.policies.inputs import Incoming
from pi0_server.policies.policy import MAX_STREAMS
from pi0_server.policies.version import Version

_LONGEST_CLOSE_REASON = 123  # bytes, in a websocket
_FINAL = (StatusCode.UNAUTHENTICATED, StatusCode.NOT_FOUND)  # trying again would not help


class OpenpiEndpoint:
    def __init__(self, service: PolicyService) -> None:
        self._service = service
        self._early_robots = 0

    def new_connection(self) -> WebSocket:
        return WebSocket(self._serve)

    async def _serve(self, socket: WebSocket, request: Request) -> None:
        try:
            if (caller := self._answer_http(socket, request)) and socket.accept(request):
                await self._wait_for_the_policy()
                choice = _choice_in(request.path)
                version = self._service.choose(choice)
                choice.policy = version.name  # or a second policy would strand it at a reset
                recipe = version.policy.transforms.recipe
                greeting = [openpi_messages.pack(recipe.openpi_metadata or {})]
                while True:
                    await self._converse(socket, caller, choice, version, greeting)
                    version = self._service.choose(choice)
        except EndStream as end:
            code = CloseCode.POLICY_VIOLATION if end.code in _FINAL else CloseCode.TRY_AGAIN_LATER
            socket.close(code, _shortened(end.details))
        finally:
            socket.close()

    def _answer_http(self, socket: WebSocket, request: Request) -> Caller | None:
        """Return the caller instead, if it is a robot that may open a websocket."""
        headers = request.headers
        try:
            if request.path.partition("?")[0] == "/healthz" and "Upgrade" not in headers:
                self._service.available_pipeline()
                socket.reply_over_http(HTTPStatus.OK, "OK")
            # Any web page may open a websocket to loopback.
            elif any(
                origin.partition("://")[2] not in headers.get_all("Host")
                for origin in headers.get_all("Origin")
            ):
                socket.reply_over_http(HTTPStatus.FORBIDDEN, "other sites' pages are not served")
            else:
                authorization = next(iter(headers.get_all("Authorization")), None)
                return self._service.identify(socket.peer, authorization)
        except EndStream as end:
            lacks_token = end.code == StatusCode.UNAUTHENTICATED
            status = HTTPStatus.UNAUTHORIZED if lacks_token else HTTPStatus.SERVICE_UNAVAILABLE
            socket.reply_over_http(status, end.details)
        return None

    async def _wait_for_the_policy(self) -> None:
        """openpi's client gives up on any refusal but a closed port, so it is kept waiting."""
        if self._early_robots >= MAX_STREAMS:
            raise EndStream(StatusCode.RESOURCE_EXHAUSTED, f"{MAX_STREAMS} robots are waiting")
        self._early_robots += 1
        try:
            await self._service.opened.wait()
        finally:
            self._early_robots -= 1

    async def _converse(
        self, socket: WebSocket, caller: Caller, choice: pb.Choice, version: Version,
        greeting: list[bytes],
    ) -> None:  # fmt: skip
        """It returns when the robot resets, if its next episode belongs to another version."""
        transforms = version.policy.transforms
        answered = asyncio.Event()
        answered.set()

        async def read(loan: Loan) -> bytes | bytearray | None:
            """One at a time: replies carry no id, so they must keep their order."""
            if greeting:  # only now is it certain that the stream has a place
                await socket.write(greeting.pop())
            await answered.wait()
            while True:
                message = await socket.read(loan)
                if (replies := openpi_messages.replies_to_reset(message)) is None:
                    answered.clear()
                    return message
                for reply in replies:
                    await socket.write(reply)
                if self._service.choose(choice) is not version:
                    return None

        def parse(message: bytes | bytearray) -> Incoming:
            return openpi_messages.read_observation(message, transforms)

        async def write(response: pb.InferResponse) -> None:
            is_chunk = response.HasField("chunk")
            await socket.write(
                openpi_messages.write_chunk(response.chunk) if is_chunk else response.error.message
            )
            answered.set()

        await self._service.serve_stream(caller, read, write, parse, version)


def _choice_in(target: str) -> pb.Choice:
    """From /POLICY?robot=NAME."""
    path, _, query = target.partition("?")
    robot = parse_qs(query).get("robot", [""])[0]
    return pb.Choice(policy=unquote(path.strip("/")), robot=robot)


def _shortened(reason: str) -> str:
    if len(text := reason.encode()) <= _LONGEST_CLOSE_REASON:
        return reason
    return text[: _LONGEST_CLOSE_REASON - 3].decode(errors="ignore") + "..."
