"""One chunk at a time, from blocking code."""

import logging
import threading
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from functools import partial
from typing import Any, NamedTuple

from numpy.typing import ArrayLike

from pi0_client.credentials import ANONYMOUS, Credentials
from pi0_client.errors import InvalidObservation, PolicyError, PolicyTimeout, ServerUnavailable
from pi0_client.link import agreement
from pi0_client.link.channel import read_address
from pi0_client.link.connection import Connection
from pi0_client.wire.names import Joints, read_policy_name
from pi0_client.wire.replies import Chunk, Description, read_chunk
from pi0_client.wire.requests import (
    build_request,
    order_state,
    read_frames,
    read_state,
    set_leftover,
    set_randomness,
)
from pi0_proto import policy_pb2 as pb

log = logging.getLogger("pi0_client")

DEFAULT_ADDRESS = "127.0.0.1:50051"
DEFAULT_TIMEOUT = 60.0
_RETRY_SECONDS = 0.2
NO_TURN = "an earlier call on this client took all the time"


class Observation(NamedTuple):
    """`infer`'s arguments, as one item for `infer_many`."""

    images: Mapping[str, Any]
    state: Joints
    prompt: str
    noise: ArrayLike | None = None
    seed: int | None = None
    leftover: ArrayLike | None = None
    delay_steps: int = 0


class PolicyClient:
    """One robot's stream to a server. It connects on first use, and again after a break.

    `timeout` is in seconds, and includes waiting for a server that is still starting. Frames are
    RGB unless `bgr` is set. `jpeg_quality` saves bandwidth, and changes the actions slightly.
    """

    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        *,
        policy: str | None = None,
        credentials: Credentials = ANONYMOUS,
        timeout: float = DEFAULT_TIMEOUT,
        bgr: bool = False,
        jpeg_quality: int | None = None,
    ) -> None:
        self._address = read_address(address)
        self._policy = read_policy_name(policy)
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
        state: Joints,
        prompt: str,
        *,
        noise: ArrayLike | None = None,
        seed: int | None = None,
        leftover: ArrayLike | None = None,
        delay_steps: int = 0,
        bgr: bool | None = None,
        timeout: float | None = None,
    ) -> Chunk:
        """`leftover` is the last chunk's rows that are not executed yet, for this one to continue.
        `delay_steps` of them will have been executed by the time that it arrives."""
        observation = Observation(images, state, prompt, noise, seed, leftover, delay_steps)
        with self._connected(timeout) as (connection, deadline):
            description = connection.description
            request, cameras = self._build_request(description, observation, bgr)
            chunk = read_chunk(connection.ask(request, time_left(deadline)), description)
            self._cameras = cameras
        return chunk

    def infer_many(
        self, observations: Iterable[Observation], *, timeout: float | None = None
    ) -> list[Chunk]:
        """A chunk for each observation, such as one for each simulated environment.

        The server computes them in batches. `timeout` is for each chunk after the one before it.
        """
        with self._connected(timeout) as (connection, _):
            description, cameras = connection.description, set(self._cameras)

            def requests() -> Iterator[pb.InferRequest]:
                for observation in observations:
                    request, sent = self._build_request(description, observation, None)
                    cameras.update(sent)
                    yield request

            each_wait = time_left(self._deadline(timeout))
            with closing(connection.ask_many(requests(), each_wait)) as responses:
                chunks = [read_chunk(response, description) for response in responses]
            self._cameras = cameras
        return chunks

    def close(self) -> None:
        """Also ends a call that is waiting in another thread."""
        self._closed.set()
        if self._connection:
            self._connection.close()

    def __enter__(self) -> "PolicyClient":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _build_request(
        self, description: Description, observation: Observation, bgr: bool | None
    ) -> tuple[pb.InferRequest, set[str]]:
        """Also return the keys of its cameras."""
        frames = read_frames(observation.images)
        state = read_state(order_state(observation.state, description))
        cameras = self._check_cameras(description, frames)
        request = build_request(
            description, frames, state, observation.prompt,
            bgr=self._bgr if bgr is None else bgr, jpeg_quality=self._jpeg_quality,
        )  # fmt: skip
        set_randomness(request, observation.noise, observation.seed)
        if observation.leftover is not None:
            set_leftover(request, observation.leftover, observation.delay_steps)
        return request, cameras

    def _deadline(self, timeout: float | None) -> float:
        return time.monotonic() + (self._timeout if timeout is None else timeout)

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
        deadline = self._deadline(timeout)
        if not self._turn.acquire(timeout=time_left(deadline)):
            raise PolicyTimeout(NO_TURN)
        try:
            yield self._connect(deadline), deadline
        finally:
            self._turn.release()

    def _connect(self, deadline: float) -> Connection:
        while not self._closed.is_set():
            if self._connection and not self._connection.broken:
                return self._connection
            try:
                self._connection = self._open(time_left(deadline))
            except ServerUnavailable:
                self._closed.wait(min(_RETRY_SECONDS, time_left(deadline)))
                if time_left(deadline) < _RETRY_SECONDS / 4:  # too little for a try to tell us more
                    raise
        self.close()  # a connection may have opened meanwhile
        raise PolicyError("the client is closed")

    def _open(self, timeout: float) -> Connection:
        """After a break it asks for the same policy, and if it can, the same checkpoint."""
        connect = partial(Connection, self._address, self._credentials, timeout)
        if self._connection is None:
            return connect(pb.Choice(policy=self._policy))
        last = self._connection.description
        wanted = pb.Choice(policy=last.policy_name, fingerprint=last.fingerprint)
        connection = connect(wanted) if self._policy else agreement.reconnect(connect, wanted)
        offered = connection.description
        if offered.fingerprint == last.fingerprint:
            return connection
        news = f"{self._address} now serves another checkpoint, {offered.checkpoint}"
        if changed := last.conflicts_with(offered):
            connection.close()
            raise PolicyError(
                f"{news}, with other {', '.join(changed)}. To use it, make a new client"
            )
        log.warning("%s, in place of %s", news, last.checkpoint)
        return connection


def time_left(deadline: float) -> float:
    return min(max(deadline - time.monotonic(), 0.0), 86_400.0)  # locks refuse an infinite wait
