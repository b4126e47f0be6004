"""The threads that decode and resize frames, kept apart so that nobody waits behind large ones."""

import asyncio
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

SMALL_PIXELS = 10**6  # in one request: three VGA frames


class Decoders:
    def __init__(self) -> None:
        cores = min(os.cpu_count() or 1, 8)  # a thread on the largest frame takes about 200 MiB
        self._small_reserved = ThreadPoolExecutor(cores, "small-frames")
        self._large_reserved = ThreadPoolExecutor(max(cores // 2, 1), "large-frames")
        self._beside_robots = ThreadPoolExecutor(max(cores // 4, 1), "other-frames")
        self._alone = ThreadPoolExecutor(min(cores, 4), "frames")

    async def run_reserved(self, decode: Callable[[], T], count_pixels: Callable[[], int]) -> T:
        def decode_if_small() -> T | None:
            return decode() if count_pixels() <= SMALL_PIXELS else None

        decoded = await asyncio.wrap_future(self._small_reserved.submit(decode_if_small))
        if decoded is None:
            return await asyncio.wrap_future(self._large_reserved.submit(decode))
        return decoded

    async def run_unreserved(self, decode: Callable[[], T], beside_robots: bool) -> T:
        threads = self._beside_robots if beside_robots else self._alone
        return await asyncio.wrap_future(threads.submit(decode))
