"""A TCP relay on loopback that behaves like a poor link: it jitters, stalls and fills up."""

import asyncio
import contextlib
import random
import socket
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

_READ_BYTES = 16_384
_WINDOW_READS = 256  # in flight each way, for each connection, before its sender is held up
_REQUEST_BYTES = 1_000  # a burst that starts with this much is a request, not a ping or a join
_BURST_SECONDS = 0.005


@dataclass(frozen=True)
class Faults:
    jitter: tuple[float, float] = (0, 0)  # each way, in seconds
    late_share: float = 0  # of requests; they hold up what follows them, as TCP does
    late_by: tuple[float, float] = (0, 0)
    megabits: float | None = None  # a second each way, for all connections together

    def one_way(self, chance: random.Random, is_request: bool) -> float:
        is_late = is_request and chance.random() < self.late_share
        return chance.uniform(*self.jitter) + is_late * chance.uniform(*self.late_by)

    def seconds_to_send(self, size: int) -> float:
        return 8 * size / (1e6 * self.megabits) if self.megabits else 0.0


class Relay:
    """One link to one or more servers. Robots connect to `addresses` in place of `targets`."""

    def __init__(self, targets: str | Sequence[str], faults: Faults, seed: int = 0) -> None:
        self.faults = faults  # may be replaced while it runs
        self.bytes_sent = 0  # by robots
        self._chance = random.Random(seed)
        self._air_is_free_at = {True: 0.0, False: 0.0}  # by whether it is the uplink
        self._targets = [targets] if isinstance(targets, str) else targets
        self._listeners = [socket.create_server(("127.0.0.1", 0)) for _ in self._targets]
        self.addresses = [f"127.0.0.1:{s.getsockname()[1]}" for s in self._listeners]
        self.address = self.addresses[0]
        self._closing = threading.Event()
        self._thread = threading.Thread(
            target=asyncio.run, args=[self._run()], name="pi0-relay", daemon=True
        )
        self._thread.start()

    def close(self) -> None:
        self._closing.set()
        self._thread.join()

    def __enter__(self) -> "Relay":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def _run(self) -> None:
        servers = [
            await asyncio.start_server(partial(self._relay, target), sock=listener)
            for target, listener in zip(self._targets, self._listeners, strict=True)
        ]
        while not self._closing.is_set():
            await asyncio.sleep(0.05)
        for server in servers:
            server.close()

    async def _relay(
        self, target: str, from_robot: asyncio.StreamReader, to_robot: asyncio.StreamWriter
    ) -> None:
        host, _, port = target.rpartition(":")
        # Our own socket was made without the protocol number that makes asyncio do this.
        to_robot.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with contextlib.closing(to_robot), contextlib.suppress(OSError, asyncio.CancelledError):
            from_server, to_server = await asyncio.open_connection(host.strip("[]"), port)
            with contextlib.closing(to_server):
                await asyncio.gather(
                    self._carry(from_robot, to_server, is_uplink=True),
                    self._carry(from_server, to_robot, is_uplink=False),
                )

    async def _carry(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, is_uplink: bool
    ) -> None:
        clock = asyncio.get_running_loop().time
        in_flight: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue(_WINDOW_READS)

        async def deliver() -> None:
            with contextlib.closing(writer):
                while (piece := await in_flight.get())[1]:
                    await asyncio.sleep(piece[0] - clock())
                    if writer.is_closing():
                        continue  # its sender must not be held up
                    with contextlib.suppress(OSError):
                        writer.write(piece[1])
                        await writer.drain()

        delivering, sent_at, delay, in_request = asyncio.create_task(deliver()), 0.0, 0.0, False
        with contextlib.suppress(OSError):
            while data := await reader.read(_READ_BYTES):
                now, is_request = clock(), is_uplink and len(data) >= _REQUEST_BYTES
                # A burst shares one delay; a draw for each piece would always give the longest.
                if now - sent_at > _BURST_SECONDS or is_request > in_request:
                    delay, in_request = self.faults.one_way(self._chance, is_request), is_request
                # Each piece waits for its turn, so connections share the link piece by piece.
                sent_at = max(now, self._air_is_free_at[is_uplink])
                sent_at += self.faults.seconds_to_send(len(data))
                self._air_is_free_at[is_uplink] = sent_at
                self.bytes_sent += is_uplink * len(data)
                await in_flight.put((sent_at + delay, data))
                if sent_at - now > _BURST_SECONDS:
                    await asyncio.sleep(sent_at - now - _BURST_SECONDS)
        await in_flight.put((0, b""))
        await delivering
