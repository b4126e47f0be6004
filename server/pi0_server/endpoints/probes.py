"""/metrics, /healthz and /readyz: one plain HTTP request for each connection."""

import asyncio
import re
from concurrent.futures import ThreadPoolExecutor
from http import HTTPStatus

from prometheus_client import CollectorRegistry, generate_latest

from pi0_server.endpoints.listener import Connection

_MAX_REQUEST_BYTES = 2**14
_REQUEST = re.compile(rb"GET (?P<path>[^?\s]*)")
_END_OF_HEADERS = re.compile(rb"\n\r?\n")
_TEXT = "text/plain; version=0.0.4; charset=utf-8"  # Prometheus's format


class Probes:
    def __init__(self, registry: CollectorRegistry) -> None:
        self.passing = {"/healthz": True, "/readyz": False}
        self._registry = registry
        self._thread = ThreadPoolExecutor(1, "metrics")

    def new_connection(self) -> Connection:
        return _ProbeConnection(self)

    async def answer(self, path: str) -> tuple[HTTPStatus, bytes]:
        if path == "/metrics":
            text = self._thread.submit(generate_latest, self._registry)
            return HTTPStatus.OK, await asyncio.wrap_future(text)
        if path not in self.passing:
            return HTTPStatus.NOT_FOUND, b"GET /metrics, /healthz or /readyz\n"
        if self.passing[path]:
            return HTTPStatus.OK, b"ok\n"
        return HTTPStatus.SERVICE_UNAVAILABLE, b"not ok\n"


class _ProbeConnection(Connection):
    def __init__(self, probes: Probes) -> None:
        super().__init__()
        self._probes, self._request, self._is_complete = probes, b"", False

    def receive(self, data: bytes) -> None:
        if self._is_complete:
            return
        self._request += data[:_MAX_REQUEST_BYTES]
        if _END_OF_HEADERS.search(self._request):
            self._is_complete = True
            self.run_while_open(self._answer())
        elif len(self._request) >= _MAX_REQUEST_BYTES:
            self.close()

    async def _answer(self) -> None:
        request = _REQUEST.match(self._request)
        status, body = await self._probes.answer(
            request["path"].decode("latin-1") if request else ""
        )
        head = (
            f"HTTP/1.0 {status.value} {status.phrase}\r\n"
            f"Content-Type: {_TEXT}\r\nContent-Length: {len(body)}\r\n\r\n"
        )
        self.send(head.encode() + body)
        self.close()
