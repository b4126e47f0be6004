"""gRPC's health and reflection services, which need no token."""

import asyncio
from collections.abc import AsyncIterator

from grpc import StatusCode
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_reflection.v1alpha import reflection
from grpc_reflection.v1alpha.reflection_pb2 import ServerReflectionRequest

from pi0_server.endpoints.grpc_calls import Call, Handler
from pi0_server.endpoints.limits import EndStream

_HEALTH = "grpc.health.v1.Health"


class StandardServices:
    def __init__(self, service_name: str, *other_services: str) -> None:
        self._known = "", service_name
        self._is_serving = False
        self._changed = asyncio.Event()
        names = service_name, *other_services, _HEALTH, reflection.SERVICE_NAME
        self._reflection = reflection.aio.ReflectionServicer(names)
        self.handlers = {
            f"/{_HEALTH}/Check": Handler(self._check),
            f"/{_HEALTH}/Watch": Handler(self._watch),
            f"/{reflection.SERVICE_NAME}/ServerReflectionInfo": Handler(self._reflect),
        }

    def set_serving(self, is_serving: bool) -> None:
        if is_serving != self._is_serving:
            self._is_serving = is_serving
            self._changed.set()
            self._changed = asyncio.Event()

    def _health_of(self, service: str) -> HealthCheckResponse:
        status = "SERVING" if self._is_serving else "NOT_SERVING"
        return HealthCheckResponse(status=status if service in self._known else "SERVICE_UNKNOWN")

    async def _check(self, call: Call) -> None:
        service = HealthCheckRequest.FromString(await call.read() or b"").service
        if service not in self._known:
            raise EndStream(StatusCode.NOT_FOUND, "there is no such service")
        await call.write(self._health_of(service))

    async def _watch(self, call: Call) -> None:
        service = HealthCheckRequest.FromString(await call.read() or b"").service
        while True:
            changed = self._changed
            await call.write(self._health_of(service))
            await changed.wait()

    async def _reflect(self, call: Call) -> None:
        async def requests() -> AsyncIterator[ServerReflectionRequest]:
            while (message := await call.read()) is not None:
                yield ServerReflectionRequest.FromString(message)

        async for response in self._reflection.ServerReflectionInfo(requests(), None):
            await call.write(response)
