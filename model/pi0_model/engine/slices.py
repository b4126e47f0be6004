"""Starting or stopping an engine while others serve, in the slack between their batches.

The work is ordinary code on a thread of its own. A slice is a stretch of time in which the engines'
thread stands still for it. The work calls `pause` often, and waits there for its next slice. On a
thread that is not `in_slices`, these functions do nothing.

A slice ends on time even if the work has not paused, because a compiler or a disk holds it up. The
work then goes on beside the batches until its next pause. So whatever must never overlap a batch
belongs in `uninterrupted` or `never_beside_batches`.
"""

import threading
import time
from collections.abc import Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import fields, replace
from functools import partial
from typing import Any

import torch

from pi0_model.engine.interface import InSlice
from pi0_model.network.ops import Ops

SLICE_SECONDS = 0.02
_NO_NEW_STEP_AFTER = 0.75 * SLICE_SECONDS
_FIRST_GUESS_SECONDS = 0.2  # for a kind of uninterrupted work that has not been timed yet


class Abandoned(BaseException):
    """`in_slice` has raised `reason`. No Exception, or start-up would try its next path."""

    def __init__(self, reason: BaseException) -> None:
        self.reason = reason


class _Slice:
    def __init__(self, limit: float | None) -> None:
        self._limit = limit
        self.began: float | None = None
        self.decided, self.finished = threading.Event(), threading.Event()

    def stand_still(self) -> None:
        """On the engines' thread."""
        self.began = time.perf_counter()
        self.decided.set()
        self.finished.wait(self._limit)

    def age(self) -> float:
        return 0.0 if self.began is None else time.perf_counter() - self.began


class _Slices:
    def __init__(self, in_slice: InSlice, device: torch.device, asker: ThreadPoolExecutor) -> None:
        self._in_slice, self._device, self._asker = in_slice, device, asker
        self._slice: _Slice | None = None
        self._durations: dict[Hashable, float] = {}
        self._is_uninterrupted = False
        self._may_overlap = True
        self.waited = 0.0

    def pause(self) -> None:
        if self._is_uninterrupted:
            return
        self._wait_for_device()
        if self._slice is None or self._slice.age() > _NO_NEW_STEP_AFTER:
            self._begin(SLICE_SECONDS, self._may_overlap)

    def end(self) -> None:
        if self._slice:
            self._slice.finished.set()
            self._slice = None

    @contextmanager
    def uninterrupted(self, kind: Hashable) -> Iterator[None]:
        if self._is_uninterrupted:
            yield
            return
        self._wait_for_device()
        own = self._begin(self._durations.get(kind, _FIRST_GUESS_SECONDS), may_overlap=False)
        self._is_uninterrupted = True
        try:
            yield
            self._wait_for_device()
            self._durations[kind] = own.age()
        finally:
            self._is_uninterrupted = False
            self.end()

    @contextmanager
    def never_beside_batches(self) -> Iterator[None]:
        self._begin(SLICE_SECONDS, may_overlap=False)
        self._may_overlap = False
        try:
            yield
        finally:
            self._may_overlap = True
            self.end()

    def _begin(self, seconds: float, may_overlap: bool) -> _Slice:
        self.end()
        asked, new = time.perf_counter(), _Slice(seconds if may_overlap else None)
        answer = self._asker.submit(self._in_slice, new.stand_still, seconds)
        answer.add_done_callback(lambda _: new.decided.set())
        self._slice = new
        new.decided.wait()
        if new.began is None:
            raise Abandoned(answer.exception() or RuntimeError("in_slice did not run its work"))
        self.waited += time.perf_counter() - asked
        return new

    def _wait_for_device(self) -> None:
        """Else the host would queue far more than a slice's worth in front of the next batch."""
        if self._slice and self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()


_current: ContextVar[_Slices | None] = ContextVar("slices", default=None)


@contextmanager
def in_slices(in_slice: InSlice | None, device: torch.device) -> Iterator[None]:
    """For this thread. If `in_slice` raises, the work ends with `Abandoned`."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if in_slice is None:
        yield
        return
    with ThreadPoolExecutor(1, "slices") as asker:
        slices = _Slices(in_slice, device, asker)
        before = _current.set(slices)
        try:
            yield
        finally:
            slices.end()
            _current.reset(before)


def is_sliced() -> bool:
    return _current.get() is not None


def pause() -> None:
    """Go on in this slice if it has time left, and else in the next."""
    if slices := _current.get():
        slices.pause()


def end_slice() -> None:
    """For work that delays no batch. It runs beside them until the next `pause`."""
    if slices := _current.get():
        slices.end()


def uninterrupted(kind: Hashable) -> AbstractContextManager[None]:
    """One slice of its own, however long. It asks for the time that this `kind` last took."""
    return slices.uninterrupted(kind) if (slices := _current.get()) else nullcontext()


def never_beside_batches() -> AbstractContextManager[None]:
    """Meanwhile, each slice lasts until the work pauses."""
    return slices.never_beside_batches() if (slices := _current.get()) else nullcontext()


def seconds_waited() -> float:
    """For slices, so far."""
    return slices.waited if (slices := _current.get()) else 0.0


def pausing(ops: Ops) -> Ops:
    """With a pause before each operation."""
    if not is_sliced():
        return ops
    present = {field.name: op for field in fields(ops) if callable(op := getattr(ops, field.name))}
    return replace(ops, **{name: partial(_after_pause, op) for name, op in present.items()})


def _after_pause(operation: Any, *arguments: Any, **options: Any) -> Any:
    pause()
    return operation(*arguments, **options)
