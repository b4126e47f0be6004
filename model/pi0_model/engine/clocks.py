"""Timing work on a device: marks between its parts, which are read once it has all run."""

import itertools
import time

import torch


class _WallClock:
    def __init__(self, marks: int) -> None:
        self._times = [0.0] * marks

    def mark(self, index: int) -> None:
        self._times[index] = time.perf_counter()

    def intervals_ms(self) -> list[float]:
        return [1e3 * (end - start) for start, end in itertools.pairwise(self._times)]


class _EventClock:
    def __init__(self, marks: int) -> None:
        self._events = [torch.cuda.Event(enable_timing=True) for _ in range(marks)]

    def mark(self, index: int) -> None:
        self._events[index].record()

    def intervals_ms(self) -> list[float]:
        self._events[-1].synchronize()
        return [start.elapsed_time(end) for start, end in itertools.pairwise(self._events)]


def clock_for(device: torch.device, marks: int) -> _WallClock | _EventClock:
    return _EventClock(marks) if device.type == "cuda" else _WallClock(marks)
