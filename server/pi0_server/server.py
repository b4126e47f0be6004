"""The life of the process: listen, load, serve, drain, stop."""

import asyncio
import contextlib
import gc
import logging
import os
import signal
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from pi0_client.errors import PolicyError
from pi0_client.recording.recorder import Recorder
from pi0_model.checkpoint.sources.remote import cache_folder
from pi0_model.errors import SetupError
from pi0_server.access.access import Access, read_access
from pi0_server.batching.dispatcher import Dispatcher
from pi0_server.catalog.catalog import Catalog
from pi0_server.catalog.file import Entry, Source, read_policies
from pi0_server.catalog.updater import Updater
from pi0_server.endpoints.grpc_calls import GrpcConnection
from pi0_server.endpoints.listener import Connection, Listener
from pi0_server.endpoints.openpi_port import OpenpiEndpoint
from pi0_server.endpoints.probes import Probes
from pi0_server.endpoints.service import PolicyService
from pi0_server.fleet.holds import Holds
from pi0_server.monitoring.metrics import Metrics
from pi0_server.policies.loader import Loader
from pi0_server.settings import Settings

log = logging.getLogger(__name__)

_GRACE_SECONDS = 1.0


class Server:
    """The ports answer from `listen` on, and say "not ready" until `run` has its policies."""

    def __init__(
        self, settings: Settings, access: Access, recorder: Recorder | None, holds: Holds
    ) -> None:
        self._settings, self._access, self._recorder = settings, access, recorder
        self._metrics = Metrics()
        self._catalog = Catalog(self._metrics.policies, settings.keep_old_seconds)
        self._catalog.wanted = read_entries(settings)
        self._service = PolicyService(self._metrics, access, self._catalog, recorder, holds)
        self._probes = Probes(self._metrics.registry)
        self._listeners: list[Listener] = []

    async def listen(
        self, host: str, port: int, metrics_port: int, openpi_port: int | None = None
    ) -> None:
        host, tls = host.strip("[]"), self._access.tls
        prefix = f"[{host}]" if ":" in host else host

        def bind(flag: str, port: int, connect: Callable[[], Connection], alpn: str = "") -> str:
            """`alpn` names the protocol to TLS. A port with none is never encrypted."""
            context = partial(tls.context, alpn) if tls and alpn else None
            try:
                self._listeners.append(Listener(host, port, connect, context))
            except OSError as error:
                raise SetupError(
                    f"cannot listen on {prefix}:{port}: {os.strerror(error.errno or 0)} "
                    f"(see --host and {flag})"
                ) from None
            return f"{prefix}:{self._listeners[-1].port}"

        self.address = bind("--port", port, partial(GrpcConnection, self._service.route), "h2")
        probes = bind("--metrics-port", metrics_port, self._probes.new_connection)
        self.metrics_url = f"http://{probes}"
        if openpi_port is not None:
            connect = OpenpiEndpoint(self._service).new_connection
            openpi = bind("--openpi-port", openpi_port, connect, "http/1.1")
            self.openpi_url = f"{'wss' if tls else 'ws'}://{openpi}"
            log.info("openpi's protocol is at %s", self.openpi_url)
        log.info("listening on %s, with metrics and probes at %s", self.address, self.metrics_url)

    async def run(self, new_loader: Callable[[], Loader]) -> None:
        """Serve until cancelled, or until the device fails."""
        started = time.monotonic()
        # One thread owns compilation, graph capture and replay.
        engine_thread = ThreadPoolExecutor(1, "engine")
        dispatcher = Dispatcher(engine_thread, self._metrics.engine_seconds.inc)
        following = asyncio.create_task(self._service.follow_tokens())
        tasks = [dispatcher.watchdog.failure]
        try:
            loader = await asyncio.wrap_future(engine_thread.submit(new_loader))
            updater = Updater(
                self._catalog, loader, dispatcher, self._metrics, self._service.review_streams
            )
            await updater.load_first(engine_thread)
            loader.prepare_to_serve()
            self._metrics.weight_bytes.set_function(loader.weight_bytes)
            gc.freeze()  # or a full collection would walk torch's objects in mid-request
            _keep_freed_memory()
            if self._settings.policies:
                jobs = updater.jobs(partial(read_entries, self._settings))
                tasks += map(asyncio.create_task, jobs)
            self._service.open(dispatcher)
            self._set_ready(True)
            log.info("ready on %s after %.1f s", self.address, time.monotonic() - started)
            await asyncio.gather(*tasks)
        except Exception:
            self._probes.passing["/healthz"] = False
            raise
        finally:
            for task in (following, *tasks):
                task.cancel()
            self._set_ready(False)
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._service.stop(), _GRACE_SECONDS)
            await asyncio.gather(*(listener.close() for listener in self._listeners))
            dispatcher.close()
            engine_thread.shutdown(wait=False)
            if self._recorder:
                await asyncio.to_thread(self._recorder.close)

    async def drain(self, seconds: float) -> None:
        """Take no new robot, and go on serving those that are here until they have moved."""
        self._set_ready(False)
        log.info("draining: robots have %g s to move to another replica", seconds)
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._service.drain(), seconds)

    def _set_ready(self, ready: bool) -> None:
        self._probes.passing["/readyz"] = ready
        self._metrics.ready.set(ready)
        self._service.standard.set_serving(ready)


def read_entries(settings: Settings) -> dict[str, Entry]:
    if settings.policies:
        return read_policies(settings.policies, settings)
    return {settings.policy_name: Entry(Source(settings))}


def _keep_freed_memory() -> None:
    """glibc returns each message's buffers to the kernel, and the next one pays in page faults,
    until a larger block has been freed. From then on it keeps twice that size (see mallopt(3))."""
    bytes(31 * 2**20)


def _start_recorder(settings: Settings) -> Recorder | None:
    if settings.record is None:
        return None
    try:
        return Recorder(settings.record, settings.record_megabytes, owner="pi0-serve server")
    except (OSError, ValueError, PolicyError) as error:
        raise SetupError(f"--record: {error}") from None


def _read_holds(settings: Settings) -> Holds:
    """Robots come back to the same port, so that tells which earlier server this one follows."""
    return Holds(cache_folder() / f"holds-{settings.port}.json" if settings.port else None)


async def serve(new_loader: Callable[[], Loader], settings: Settings) -> None:
    """Until SIGINT, or SIGTERM and the drain that follows it."""
    server = Server(
        settings, read_access(settings), _start_recorder(settings), _read_holds(settings)
    )
    terminated = asyncio.Event()
    await server.listen(settings.host, settings.port, settings.metrics_port, settings.openpi_port)
    running = asyncio.create_task(server.run(new_loader))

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
