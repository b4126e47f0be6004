"""One chunk at a time, from asyncio."""

import asyncio
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent import futures
from functools import partial
from typing import Any, TypeVar

from numpy.typing import ArrayLike

from pi0_client.client import (
    DEFAULT_ADDRESS,
    DEFAULT_TIMEOUT,
    NO_TURN,
    Observation,
    PolicyClient,
    time_left,
)
from pi0_client.credentials import ANONYMOUS, Credentials
from pi0_client.errors import PolicyError, PolicyTimeout
from pi0_client.wire.names import Joints
from pi0_client.wire.replies import Chunk, Description

T = TypeVar("T")


class AsyncPolicyClient:
    """`PolicyClient` for asyncio. Resizing and waiting happen off the event loop."""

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
        self._client = PolicyClient(
            address, policy=policy, credentials=credentials, timeout=timeout,
            bgr=bgr, jpeg_quality=jpeg_quality,
        )  # fmt: skip
        self._timeout = timeout
        # Its own: in the loop's shared pool, a few waiting robots would hold up the rest. Only
        # one, so that calls await their turn in its queue, where they can still be cancelled.
        self._thread = futures.ThreadPoolExecutor(1, "pi0-async")

    async def describe(self, *, timeout: float | None = None) -> Description:
        return await self._off_loop(self._client.describe, timeout)

    async def infer(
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
        infer = partial(
            self._client.infer, images, state, prompt,
            noise=noise, seed=seed, leftover=leftover, delay_steps=delay_steps, bgr=bgr,
        )  # fmt: skip
        return await self._off_loop(infer, timeout)

    async def infer_many(
        self, observations: Iterable[Observation], *, timeout: float | None = None
    ) -> list[Chunk]:
        return await self._off_loop(partial(self._client.infer_many, observations), timeout)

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
            job = self._thread.submit(lambda: call(timeout=time_left(deadline)))
        except RuntimeError:
            raise PolicyError("the client is closed") from None
        result = asyncio.wrap_future(job)
        try:
            await asyncio.wait([result], timeout=time_left(deadline))
            if job.cancel():
                raise PolicyTimeout(NO_TURN)
            return await result
        finally:
            job.cancel()
            result.cancel()
