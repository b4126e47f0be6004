"""Capturing CUDA graphs, which a CPU cannot run."""

import gc
from collections.abc import Callable
from typing import Any

import torch

Work = Callable[[], None]


class CaptureError(RuntimeError):
    """torch does not restore the stream after this, so the process cannot use the GPU again."""


def capture(work: Work, pool: Any = None) -> Work:
    """Record `work`, and return what replays it. Graphs of one pool must never overlap."""
    work()  # compiles, tunes and loads whatever a capture could not
    graph = torch.cuda.CUDAGraph()
    gc.disable()  # freeing another graph would end the capture
    try:
        with torch.cuda.graph(graph, pool=pool, capture_error_mode="thread_local"):
            work()
    except Exception as error:
        # Ending a broken capture raises too, which would hide the cause.
        cause = error.__context__ or error
        raise CaptureError(f"{type(cause).__name__}: {cause}") from error
    finally:
        gc.enable()
    return graph.replay
