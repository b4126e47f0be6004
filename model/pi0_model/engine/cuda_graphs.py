"""Capturing and timing on a GPU: the only lines of the engine that a CPU cannot run."""

import gc
import itertools
from collections.abc import Callable
from typing import Any

import torch

Stage = Callable[[], None]


def capture(stage: Stage, pool: Any = None) -> Stage:
    """Record `stage`, and return what replays it. Graphs of one pool must never overlap."""
    stage()  # compiles, tunes and loads whatever a capture could not
    graph = torch.cuda.CUDAGraph()
    gc.disable()  # freeing another graph would end the capture
    try:
        with torch.cuda.graph(graph, pool=pool, capture_error_mode="thread_local"):
            stage()
    finally:
        gc.enable()
    return graph.replay


class EventClock:
    """Marks between GPU stages, read once they have all run."""

    def __init__(self, marks: int) -> None:
        self._events = [torch.cuda.Event(enable_timing=True) for _ in range(marks)]

    def mark(self, index: int) -> None:
        self._events[index].record()

    def intervals_ms(self) -> list[float]:
        self._events[-1].synchronize()
        return [start.elapsed_time(end) for start, end in itertools.pairwise(self._events)]
