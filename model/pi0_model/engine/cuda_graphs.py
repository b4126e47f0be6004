"""Capturing CUDA graphs, which a CPU cannot run.

All graphs of a process take their temporary values from one memory pool, so they must be replayed
on one stream. That also keeps cuBLAS's workspace valid, which torch frees along with any graph
while the others still point to it.
"""

import gc
from collections.abc import Callable, Hashable
from weakref import WeakSet

import torch

from pi0_model.engine.slices import uninterrupted

Work = Callable[[], None]

_graphs: WeakSet[torch.cuda.CUDAGraph] = WeakSet()


class CaptureError(RuntimeError):
    """torch does not restore the stream after this, so the process cannot use the GPU again."""


def capture(work: Work, rehearsed: bool = False, kind: Hashable = None) -> Work:
    """Record `work`, and return what replays it. Captures of one `kind` take about as long."""
    if not rehearsed:
        work()  # compiles, tunes and loads whatever a capture could not
    with uninterrupted(("capture", kind)):
        others = list(_graphs)  # kept alive, since freeing one would end the capture
        graph = torch.cuda.CUDAGraph()
        pool = others[0].pool() if others else None  # a pool ends with its last graph
        gc.disable()  # it could free anything else that calls CUDA
        try:
            with torch.cuda.graph(graph, pool=pool, capture_error_mode="thread_local"):
                work()
        except torch.OutOfMemoryError:
            raise  # the capture has ended in order, or else that error would have replaced this
        except Exception as error:
            # Ending a broken capture raises too, which would hide the cause.
            cause = error.__context__ or error
            raise CaptureError(f"{type(cause).__name__}: {cause}") from error
        finally:
            gc.enable()
        _graphs.add(graph)
    return graph.replay
