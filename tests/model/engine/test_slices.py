"""Work on one thread, in slices that another grants."""

import threading
import time

import pytest
import torch

from pi0_model.checkpoint.load import open_checkpoint
from pi0_model.engine import slices
from pi0_model.engine.host import Host
from pi0_model.engine.slices import in_slices, never_beside_batches, pause, uninterrupted

CPU = torch.device("cpu")


class Granter:
    def __init__(self):
        self.asked, self.is_free = [], threading.Event()

    def __call__(self, work, seconds):
        self.asked.append(seconds)
        self.is_free.clear()
        work()
        self.is_free.set()


def test_a_slice_ends_on_time_though_the_work_is_held_up():
    granter = Granter()
    with in_slices(granter, CPU):
        pause()
        assert granter.is_free.wait(30)
        pause()
    assert granter.asked == [slices.SLICE_SECONDS] * 2


@pytest.mark.parametrize("alone", [lambda: uninterrupted("kind"), never_beside_batches])
def test_but_not_one_that_must_not_overlap_a_batch(alone):
    granter = Granter()
    with in_slices(granter, CPU):
        pause()
        with alone():
            assert not granter.is_free.wait(3 * slices.SLICE_SECONDS)
        assert granter.is_free.wait(30)


def test_uninterrupted_work_never_pauses_and_asks_for_what_it_last_took():
    granter = Granter()
    with in_slices(granter, CPU):
        for _ in range(2):
            with uninterrupted("kind"):
                time.sleep(0.03)
                pause()
    first, second = granter.asked
    assert first != second >= 0.03


def test_the_wait_for_slices_is_not_taken_for_an_engines_cost(monkeypatch):
    """On a clock that jumps by an hour before each slice."""
    skipped, now = [0], time.perf_counter

    def in_slice(work, seconds):
        skipped[0] += 3600
        work()

    monkeypatch.setattr(time, "perf_counter", lambda: now() + skipped[0])
    monkeypatch.setattr(slices, "_NO_NEW_STEP_AFTER", 0)
    engine, _ = Host().start(open_checkpoint("demo", num_steps=1), CPU, torch.float32, in_slice)
    assert skipped[0] and 0 < engine.cost(1, 2, 9) < 3600
