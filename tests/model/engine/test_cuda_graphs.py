"""The bookkeeping around a capture, with a stand-in for CUDA."""

import weakref
from contextlib import contextmanager

import pytest
import torch

from pi0_model.engine import cuda_graphs
from pi0_model.engine.cuda_graphs import CaptureError, capture


class Graph:
    def pool(self):
        return self.own_pool

    def replay(self):
        pass


@pytest.fixture(autouse=True)
def stand_in(monkeypatch):
    @contextmanager
    def capturing(graph, pool, capture_error_mode):
        graph.own_pool = pool or object()
        yield

    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(torch.cuda, "graph", capturing)
    monkeypatch.setattr(cuda_graphs, "_graphs", weakref.WeakSet())


def test_graphs_share_a_pool_that_is_never_taken_up_again_after_its_last_graph():
    replays = [capture(list), capture(list)]
    (pool,) = {replay.__self__.pool() for replay in replays}
    replays.clear()
    assert capture(list).__self__.pool() is not pool


def test_a_graph_that_is_dropped_during_a_capture_is_freed_after_it():
    replays, alive = [capture(list)], []
    dropped = weakref.ref(replays[0].__self__)
    capture(lambda: (replays.clear(), alive.append(bool(dropped()))), rehearsed=True)
    assert alive == [True] and dropped() is None


@pytest.mark.parametrize(
    ("error", "reported"), [(torch.OutOfMemoryError,) * 2, (RuntimeError, CaptureError)]
)
def test_only_running_out_of_memory_leaves_the_gpu_usable(error, reported):
    def failing():
        raise error("the cause")

    with pytest.raises(reported, match="the cause"):
        capture(failing, rehearsed=True)
