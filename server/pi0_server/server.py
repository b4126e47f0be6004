"""The life of the process: listen, load, serve, drain, stop."""

import asyncio
import contextlib
import gc
import logging
import signal
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import grpc
import websockets.asyncio.server
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from pi0_model.errors import SetupError
from pi0_server.access.access import Access, read_access
from pi0_server.batching.dispatcher import Dispatcher
from pi0_server.endpoints.openpi_port import OpenpiEndpoint
from pi0_server.endpoints.service import SERVICE_NAME, PolicyService
from pi0_server.monitoring.health import ProbeServer
from pi0_server.monitoring.metrics import Metrics
from pi0_server.policies.policy import MAX_MESSAGE_BYTES, Policy
from pi0_server.settings import Settings

log = logging.getLogger(__name__)

_OPTIONS = (
    # By default a second server could bind the same port, and take some of this one's robots.
    ("grpc.so_reuseport", 0),
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    # A robot that vanishes without a word gives up its place after these two.
    ("grpc.keepalive_time_ms", 5_000),
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 10_000),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 1_000),
)
_GRACE_SECONDS = 1.0


class Server:
    """The ports answer from `listen` on, and say "not ready" until `run` has its policy."""

    def __init__(self, access: Access) -> None:
        self._access = access
        self._metrics = Metrics()
        self._service = PolicyService(self._metrics, access)
        self._openpi: websockets.asyncio.server.Server | None = None
        self._health = health.aio.HealthServicer()
        self._grpc = grpc.aio.server(handlers=[self._service.handler()], options=_OPTIONS)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._grpc)
        services = (SERVICE_NAME, health.SERVICE_NAME, reflection.SERVICE_NAME)
        reflection.enable_server_reflection(services, self._grpc)

    async def listen(
        self, host: str, port: int, metrics_port: int, openpi_port: int | None = None
    ) -> None:
        host = host.strip("[]")
        prefix = f"[{host}]" if ":" in host else host
        wanted, tls, bind = f"{prefix}:{port}", self._access.tls, self._grpc
        try:
            port = (
                bind.add_secure_port(wanted, tls.for_grpc())
                if tls
                else bind.add_insecure_port(wanted)
            )
            self.address = f"{prefix}:{port}"
        except RuntimeError:
            raise SetupError(
                f"cannot listen on {prefix}:{port}: the port is in use (choose another --port), "
                "or --host is not an address of this machine"
            ) from None
        try:
            self._probes = ProbeServer(host, metrics_port, self._metrics.registry)
        except OSError as error:
            raise SetupError(
                f"cannot listen on {prefix}:{metrics_port}: {error.strerror} (see --metrics-port)"
            ) from None
        self.metrics_url = f"http://{prefix}:{self._probes.server_port}"
        if openpi_port is not None:
            try:
                self._openpi = await OpenpiEndpoint(self._service).listen(host, openpi_port, tls)
            except OSError as error:
                raise SetupError(
                    f"cannot listen on {prefix}:{openpi_port}: {error.strerror} (see --openpi-port)"
                ) from None
            openpi_port = next(iter(self._openpi.sockets)).getsockname()[1]
            self.openpi_url = f"{'wss' if tls else 'ws'}://{prefix}:{openpi_port}"
            log.info("openpi's protocol is at %s", self.openpi_url)
        await self._set_ready(False)
        await self._grpc.start()
        log.info("listening on %s, with metrics and probes at %s", self.address, self.metrics_url)

    async def run(self, load: Callable[[], Policy]) -> None:
        """Serve until cancelled, or until the device fails."""
        started = time.monotonic()
        # One thread owns compilation, graph capture and replay.
        engine_thread = ThreadPoolExecutor(1, "engine")
        following = asyncio.create_task(self._service.follow_tokens())
        try:
            policy = await asyncio.wrap_future(engine_thread.submit(load))
            gc.freeze()  # or a full collection would walk torch's objects in mid-request
            dispatcher = Dispatcher(policy.engine, engine_thread, self._metrics.engine_seconds.inc)
            self._service.open(policy, dispatcher)
            await self._set_ready(True)
            log.info("ready on %s after %.1f s", self.address, time.monotonic() - started)
            await dispatcher.failure
        except Exception:
            self._probes.passing["/healthz"] = False
            raise
        finally:
            following.cancel()
            await self._set_ready(False)
            if self._openpi:
                self._openpi.close()
            await self._grpc.stop(_GRACE_SECONDS)
            self._probes.close()
            engine_thread.shutdown(wait=False)

    async def drain(self, seconds: float) -> None:
        """Take no new robot, and go on serving those that are here until they have moved."""
        await self._set_ready(False)
        log.info("draining: robots have %g s to move to another replica", seconds)
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._service.drain(), seconds)

    async def _set_ready(self, ready: bool) -> None:
        self._probes.passing["/readyz"] = ready
        self._metrics.ready.set(ready)
        statuses = health_pb2.HealthCheckResponse
        for service in ("", SERVICE_NAME):
            await self._health.set(service, statuses.SERVING if ready else statuses.NOT_SERVING)


async def serve(load: Callable[[], Policy], settings: Settings) -> None:
    """Until SIGINT, or SIGTERM and the drain that follows it."""
    server, terminated = Server(read_access(settings)), asyncio.Event()
    await server.listen(settings.host, settings.port, settings.metrics_port, settings.openpi_port)
    running = asyncio.create_task(server.run(load))

    async def drain_then_stop() -> None:
        await terminated.wait()
        await server.drain(settings.drain_seconds)
        running.cancel()

    stopping = asyncio.create_task(drain_then_stop())
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, terminated.set)
    asyncio.get_running_loop().add_signal_handler(signal.SIGINT, running.cancel)
    try:
        await running
    except asyncio.CancelledError:
        log.info("stopped")
    finally:
        stopping.cancel()
