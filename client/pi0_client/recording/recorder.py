"""Hands entries to a thread that writes them. No caller ever waits for the disk."""

import contextlib
import itertools
import logging
import random
import threading
import time
from collections import deque
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pi0_client.errors import InvalidObservation, PolicyError
from pi0_client.recording.entries import Entry, Event, Request, Response, Source, Tick
from pi0_client.recording.folder import Folder
from pi0_client.wire.requests import read_state
from pi0_proto import policy_pb2 as pb

log = logging.getLogger("pi0_client")

DEFAULT_MEGABYTES = 1000
_WRITE_SECONDS = 0.25
_MOST_WAITING_ENTRIES, _MOST_WAITING_BYTES = 20_000, 128 * 2**20
_CLOSE_SECONDS = 5.0
_NOTHING = np.empty(0, np.float32)
_seeds = random.SystemRandom()  # robots often seed the global generator alike


def make_repeatable(message: pb.InferRequest) -> None:
    """The noise that a server draws for itself could not be drawn again in a replay."""
    if message.WhichOneof("randomness") is None:
        message.seed = _seeds.getrandbits(64)


class Track(NamedTuple):
    """One robot's part of a recording."""

    recorder: "Recorder"
    source: Source

    def request(
        self, message: pb.InferRequest, size: int, arrays: Mapping[str, NDArray[Any]] | None = None
    ) -> int:
        """Return its number, for `response`. Nothing may change a message once it is added."""
        number = self.recorder.next_number()
        self.recorder.add(Request(self.source, time.time_ns(), number, message, size, arrays or {}))
        return number

    def response(self, number: int, message: pb.InferResponse) -> None:
        self.recorder.add(Response(self.source, time.time_ns(), number, message))

    def tick(self, state: ArrayLike, action: NDArray[Any] | None, problem: str | None) -> None:
        values = _NOTHING
        with contextlib.suppress(InvalidObservation):  # `step` judges it when a request is due
            values = read_state(state)
        action = _NOTHING if action is None else action.copy()
        self.recorder.add(Tick(self.source, time.time_ns(), values, action, problem or ""))

    def event(self, kind: str, text: str = "") -> None:
        self.recorder.add(Event(self.source, time.time_ns(), kind, text))


class Recorder:
    """Any thread may add entries, but only one may add requests. It takes no lock.

    Recorders with the same `owner` share their files, and so their limit, also across restarts.
    """

    def __init__(self, folder: str | Path, megabytes: float, owner: str) -> None:
        try:
            from pi0_client.recording.writer import Writer
        except ImportError as error:
            raise PolicyError(f"recording needs pi0-serve[record]: {error}") from None
        self._writer = Writer(Folder(folder, megabytes, owner))
        self._owner = Source(owner, 0)
        self._waiting: deque[Entry] = deque()
        self._numbers = itertools.count(1)
        self._bytes_added = self._bytes_taken = 0  # each has one thread that writes it
        self._refused = self._lost = self._reported = 0
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="pi0-record", daemon=True)
        self._thread.start()

    @property
    def dropped(self) -> int:
        """Entries that a slow or full disk has cost."""
        return self._refused + self._lost

    def next_number(self) -> int:
        return next(self._numbers) % 2**32  # an MCAP message's sequence

    def add(self, entry: Entry) -> None:
        size = entry.size if isinstance(entry, Request) else 0
        is_full = self._bytes_added - self._bytes_taken + size > _MOST_WAITING_BYTES
        if is_full or len(self._waiting) >= _MOST_WAITING_ENTRIES:
            self._refused += 1
            return
        self._waiting.append(entry)
        if size:
            self._bytes_added += size

    def close(self) -> None:
        """A disk that hangs does not keep the program from ending."""
        self._closing.set()
        self._thread.join(_CLOSE_SECONDS)

    def _run(self) -> None:
        """By the clock, since waking a thread would cost each tick more than recording it does."""
        is_failing = is_last = False
        while not is_last:
            is_last = self._closing.wait(_WRITE_SECONDS)
            entries = [self._waiting.popleft() for _ in range(len(self._waiting))]
            try:
                self._write(entries, is_last)
                is_failing &= not entries
            except Exception as error:
                self._lost += len(entries)
                self._writer.abandon_file()
                if not is_failing:
                    log.error("cannot record, and will keep trying: %s", error)
                is_failing = True
            self._bytes_taken += sum(e.size for e in entries if isinstance(e, Request))

    def _write(self, entries: list[Entry], is_last: bool) -> None:
        dropped = self.dropped
        if entries and dropped > self._reported:
            text = f"{dropped - self._reported} entries were dropped"
            self._writer.write(Event(self._owner, entries[0].at, "gap", text))
        too_large = sum(not self._writer.write(entry) for entry in entries)
        self._writer.flush(finish=is_last)
        self._lost += too_large
        self._reported = dropped if entries else self._reported
