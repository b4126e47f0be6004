"""When a slice may run."""

import asyncio
import math
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from pi0_model.engine.interface import Result, StageTimes
from pi0_server.batching import dispatcher
from testkit.modelled import MODELS, WaitingEngine
from testkit.simulated_fleet import Robot, simulate
from testkit.waiting import wait_until


@pytest.mark.parametrize("spread", [0, 0.5])
@pytest.mark.parametrize(
    ("robots", "seconds", "fewest"), [(24, 0.02, 30), (18, 0.2, 20), (24, 0.45, 0)]
)
def test_a_load_takes_only_the_gaps_that_a_busy_fleet_leaves(robots, seconds, fewest, spread):
    engine = WaitingEngine(MODELS["h100"])
    fleet = [Robot(engine) for _ in range(robots)]
    outcome = simulate(fleet, 30, spread=spread, slice_seconds=seconds)
    assert outcome.starved_share == 0 and outcome.slices >= fewest


@pytest.mark.parametrize(
    ("never_idle_seconds", "expected"),
    [(60, ["batch", "batch", "slice"]), (0.1, ["batch", "slice", "batch"])],
    ids=["with idle time", "without"],
)
def test_a_slice_passes_a_request_only_on_a_device_that_is_never_idle(
    never_idle_seconds, expected, monkeypatch
):
    monkeypatch.setattr(dispatcher, "_NEVER_IDLE_SECONDS", never_idle_seconds)
    order, item = [], SimpleNamespace(images=[None], tokens=[0])

    async def two_requests_and_a_slice(engine_thread):
        queue = dispatcher.Dispatcher(engine_thread, on_busy=lambda _: None)
        engine = Mock(max_batch=1, cost=lambda *_: 0.001)
        running = threading.Event()

        def run(_):
            order.append("batch")
            running.set()
            wait_until(lambda: queue._slices or "slice" in order)
            time.sleep(0.2)
            return Result([None], StageTimes(0, 0, 0))

        def load():
            running.wait()
            queue.run_in_slack(partial(order.append, "slice"), 0, timeout=60)

        engine.run = run
        answers = [queue.submit(robot, engine, item, math.inf) for robot in "ab"]
        await asyncio.gather(*answers, asyncio.to_thread(load))

    with ThreadPoolExecutor(1) as engine_thread:
        asyncio.run(two_requests_and_a_slice(engine_thread))
    assert order == expected
