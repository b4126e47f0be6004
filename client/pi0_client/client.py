"""One chunk at a time, from blocking code or from asyncio."""

import asyncio
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent import futures
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

from numpy.typing import ArrayLike

from pi0_client.credentials import ANONYMOUS, Credentials
from pi0_client.errors import InvalidObservation, PolicyError, PolicyTimeout, ServerUnavailable
from pi0_client.link.connection import Connection
from pi0_client.wire.replies import Chunk, Description, read_chunk
from pi0_client.wire.requests import build_request, read_frames, read_state, set_randomness

T = TypeVar("T")

DEFAULT_ADDRESS = "127.0.0.1:50051"
DEFAULT_TIMEOUT = 60.0
_RETRY_SECONDS = 0.2
_NO_TURN = "an earlier call on this client took all the time"


class PolicyClient:
    """One robot's stream to a server. It connects on first use, and again after a break.

    `timeout` is in seconds, and includes waiting for a server that is still starting. Frames are
    RGB unless `bgr` is set. `jpeg_quality` saves bandwidth, and changes the actions slightly.
    """

    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        *,
        credentials: Credentials = ANONYMOUS,
        timeout: float = DEFAULT_TIMEOUT,
        bgr: bool = False,
        jpeg_quality: int | None = None,
    ) -> None:
        self._address = address
        self._credentials = credentials
        self._timeout = timeout
        self._bgr = bgr
        self._jpeg_quality = jpeg_quality
        self._cameras: set[str] = set()  # the keys of those that it has sent, on any connection
        self._connection: Connection | None = None
        self._turn = threading.Lock()  # a second request on a stream would supersede the first
        self._closed = threading.Event()

    def describe(self, *, timeout: float | None = None) -> Description:
        with self._connected(timeout) as (connection, _):
            return connection.description

    def infer(
        self,
        images: Mapping[str, Any],
        state: ArrayLike,
        prompt: str,
        *,
        noise: ArrayLike | None = None,
        seed: int | None = None,
        bgr: bool | None = None,
        timeout: float | None = None,
    ) -> Chunk:
        frames, vector = read_frames(images), read_state(state)
        bgr = self._bgr if bgr is None else bgr
        with self._connected(timeout) as (connection, deadline):
            cameras = self._check_cameras(connection.description, frames)
            request = build_request(
                connection.description, frames, vector, prompt,
                bgr=bgr, jpeg_quality=self._jpeg_quality,
            )  # fmt: skip
            set_randomness(request, noise, seed)
            try:
                response = connection.send(request).result(_left(deadline))
            except futures.TimeoutError:
                raise PolicyTimeout(f"{self._address} sent no chunk in time") from None
            chunk = read_chunk(response, connection.description)
            self._cameras = cameras
        return chunk

    def close(self) -> None:
        """Also ends a call that is waiting in another thread."""
        self._closed.set()
        if self._connection:
            self._connection.close()

    def __enter__(self) -> "PolicyClient":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _check_cameras(self, description: Description, names: Collection[str]) -> set[str]:
        """The server checks this too, but it forgets when the connection breaks."""
        in_use = [c for c in description.cameras if c.use in ("required", "optional")]
        sent = {camera.key for camera in in_use if any(name in names for name in camera.names)}
        known = {name for camera in description.cameras for name in camera.names}
        gone = [c.key for c in in_use if c.key in self._cameras - sent]
        if gone and known.issuperset(names):  # else the server explains the unknown name
            raise InvalidObservation(
                f"the cameras {gone} were in this client's earlier requests, but are missing now. "
                "To go on without them, use a new client"
            )
        return sent

    @contextmanager
    def _connected(self, timeout: float | None) -> Iterator[tuple[Connection, float]]:
        deadline = time.monotonic() + (self._timeout if timeout is None else timeout)
        if not self._turn.acquire(timeout=_left(deadline)):
            raise PolicyTimeout(_NO_TURN)
        try:
            yield self._connect(deadline), deadline
        finally:
            self._turn.release()

    def _connect(self, deadline: float) -> Connection:
        while not self._closed.is_set():
            if self._connection and not self._connection.broken:
                return self._connection
            try:
                self._connection = Connection(self._address, self._credentials, _left(deadline))
            except ServerUnavailable:
                self._closed.wait(min(_RETRY_SECONDS, _left(deadline)))
                if _left(deadline) < _RETRY_SECONDS / 4:  # too little for a try to tell us more
                    raise
        self.close()  # a connection may have opened meanwhile
        raise PolicyError("the client is closed")


class AsyncPolicyClient:
    """`PolicyClient` for asyncio. Resizing and waiting happen off the event loop."""

    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        *,
        credentials: Credentials = ANONYMOUS,
        timeout: float = DEFAULT_TIMEOUT,
        bgr: bool = False,
        jpeg_quality: int | None = None,
    ) -> None:
        self._client = PolicyClient(
            address, credentials=credentials, timeout=timeout, bgr=bgr, jpeg_quality=jpeg_quality
        )
        self._timeout = timeout
        # Its own: in the loop's shared pool, a few waiting robots would hold up the rest. Only
        # one, so that calls await their turn in its queue, where they can still be cancelled.
        self._thread = futures.ThreadPoolExecutor(1, "pi0-async")

    async def describe(self, *, timeout: float | None = None) -> Description:
        return await self._off_loop(self._client.describe, timeout)

    async def infer(
        self,
        images: Mapping[str, Any],
        state: ArrayLike,
        prompt: str,
        *,
        noise: ArrayLike | None = None,
        seed: int | None = None,
        bgr: bool | None = None,
        timeout: float | None = None,
    ) -> Chunk:
        infer = partial(self._client.infer, noise=noise, seed=seed, bgr=bgr)
        return await self._off_loop(partial(infer, images, state, prompt), timeout)

    async def close(self) -> None:
        self._client.close()
        self._thread.shutdown(wait=False)

    async def __aenter__(self) -> "AsyncPolicyClient":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _off_loop(self, call: Callable[..., T], timeout: float | None) -> T:
        deadline = time.monotonic() + (self._timeout if timeout is None else timeout)
        try:
            job = self._thread.submit(lambda: call(timeout=_left(deadline)))
        except RuntimeError:
            raise PolicyError("the client is closed") from None
        result = asyncio.wrap_future(job)
        try:
            await asyncio.wait([result], timeout=_left(deadline))
            if job.cancel():
                raise PolicyTimeout(_NO_TURN)
            return await result
        finally:
            job.cancel()
            result.cancel()


def _left(deadline: float) -> float:
    return min(max(deadline - time.monotonic(), 0.0), 86_400.0)  # locks refuse an infinite wait
