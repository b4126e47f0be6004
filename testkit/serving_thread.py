"""A thread that runs batches back to back and grants slices between them, as a server's does."""

import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple


class Slice(NamedTuple):
    asked: float
    took: float


class ServingThread:
    """After each batch it has `slack` seconds for slices. One that has begun may take longer."""

    def __init__(self, run_batch: Callable[[], object], slack: float) -> None:
        self._run_batch, self._slack = run_batch, slack
        self._requests: queue.SimpleQueue = queue.SimpleQueue()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._serve, name="engine")
        self.slices: list[Slice] = []
        self.batch_seconds: list[float] = []
        self.results: list = []
        self._error: Exception | None = None

    def __enter__(self) -> "ServingThread":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopping.set()
        self._thread.join()
        if self._error:
            raise self._error

    def in_slice(self, work: Callable[[], None], seconds: float) -> None:
        done: Future = Future()
        self._requests.put((work, seconds, done))
        done.result()

    def _serve(self) -> None:
        while not (self._stopping.is_set() and self.batch_seconds):
            started = time.perf_counter()
            try:
                self.results.append(self._run_batch())
            except Exception as error:  # slices go on, so that no caller hangs
                self._error = self._error or error
            self.batch_seconds.append(time.perf_counter() - started)
            self._grant_slices(until=time.perf_counter() + self._slack)

    def _grant_slices(self, until: float) -> None:
        while (left := until - time.perf_counter()) > 0:
            try:
                work, seconds, done = self._requests.get(timeout=left)
            except queue.Empty:
                return
            started = time.perf_counter()
            work()
            self.slices.append(Slice(seconds, time.perf_counter() - started))
            done.set_result(None)
