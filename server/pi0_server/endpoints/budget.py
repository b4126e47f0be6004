"""The memory that all messages in the server may take together.

A stream may always hold OWN_BYTES. For a larger message it borrows from a pool as the bytes come,
and its sender waits while the pool is spent.
"""

import asyncio
from collections.abc import Awaitable
from typing import TypeVar

from grpc import StatusCode

from pi0_server.endpoints.limits import EndStream

T = TypeVar("T")

OWN_BYTES = 2**19  # three raw frames of 224 px, and the rest of their request
POOL_BYTES = 2**27
STEP_BYTES = 2**22  # the most that is borrowed ahead of what has come
MESSAGE_SECONDS = 60.0


class Pool:
    def __init__(self) -> None:
        self.total = 0
        self._loans: dict[Loan, int] = {}  # oldest first
        self._waiting: dict[Loan, tuple[int, asyncio.Future[None]]] = {}

    async def lend(self, loan: "Loan", size: int) -> None:
        self._loans.setdefault(loan, 0)
        if not self._try_to_lend(loan, size):
            granted = asyncio.get_running_loop().create_future()
            self._waiting[loan] = size, granted
            await granted

    def take_back(self, loan: "Loan") -> None:
        self.total -= self._loans.pop(loan)
        self._waiting.pop(loan, None)
        for other, (size, granted) in list(self._waiting.items()):
            if not granted.done() and self._try_to_lend(other, size):
                del self._waiting[other]
                granted.set_result(None)

    def _try_to_lend(self, loan: "Loan", size: int) -> bool:
        """The oldest message may always finish, or parts of many could fill the pool for good."""
        more = max(size - self._loans[loan], 0)
        if more and self.total + more > POOL_BYTES and loan is not next(iter(self._loans)):
            return False
        self._loans[loan] += more
        self.total += more
        return True


class Budget:
    """Robots with a reservation have a pool to themselves, so they wait behind nobody else."""

    def __init__(self) -> None:
        self.for_robots, self.for_others = Pool(), Pool()


class Loan:
    """For one message, from its first byte until its frames have been read."""

    def __init__(self, pool: Pool) -> None:
        self._pool, self._has_borrowed = pool, False

    async def raise_to(self, size: int) -> None:
        self._has_borrowed = True
        await self._pool.lend(self, size)

    def __enter__(self) -> "Loan":
        return self

    def __exit__(self, *_: object) -> None:
        if self._has_borrowed:
            self._pool.take_back(self)


async def in_time(receiving: Awaitable[T]) -> T:
    """Neither a stalled sender nor a long queue of them holds the pool for ever."""
    try:
        return await asyncio.wait_for(receiving, MESSAGE_SECONDS)
    except asyncio.TimeoutError:
        raise EndStream(
            StatusCode.RESOURCE_EXHAUSTED,
            f"a large message did not get through in {MESSAGE_SECONDS:g} s; send smaller frames",
        ) from None
