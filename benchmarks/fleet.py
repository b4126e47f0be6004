"""Fleets over real gRPC, against the modelled engines. Name parts to run only those."""

import logging
import signal
import sys
import time

import numpy as np

from benchmarks import modelled
from pi0_client import Controller
from pi0_client.load import most_robots, run_load
from tests.server_process import ServerProcess

HZ = 50


def capacity() -> None:
    """Robots replan every 25 of 50 steps."""
    for model, start in (("h100", 22), ("serial", 8)):
        with ServerProcess(command=modelled.command(model)) as server:
            most, _ = most_robots(lambda n: run_load([server.address], n, HZ, 4), start, start + 6)
            print(f"{model}, at its most: {run_load([server.address], most, HZ, 30)}")
            print(f"{model}, at twice that: {run_load([server.address], 2 * most, HZ, 30)}")


def overhead() -> None:
    with ServerProcess(command=modelled.command("zero")) as server:
        for replan_after in (25, 18):
            report = run_load([server.address], 200, HZ, 20, replan_after=replan_after)
            print(f"zero-time engine, replanning after {replan_after}: {report}")


def failover() -> None:
    """Sixteen robots on two replicas, of which one fails after 4 s."""
    for number in (signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM):
        start = lambda: ServerProcess(command=modelled.command("h100"))  # noqa: E731
        with start() as failing, start() as other:
            unsent = [number]

            def fail(elapsed: float, failing=failing, unsent=unsent) -> None:
                if elapsed > 4 and unsent:
                    failing.process.send_signal(unsent.pop())

            report = run_load([failing.address, other.address], 16, HZ, 10, each_tick=fail)
            failing.process.kill()
        print(f"{number.name}: {report}")


def step() -> None:
    random = np.random.default_rng(0)
    names = ("cam_high", "cam_left_wrist", "cam_right_wrist")
    images = {name: random.integers(0, 256, (480, 640, 3), np.uint8) for name in names}
    with (
        ServerProcess(command=modelled.command("h100")) as server,
        Controller(server.address, HZ) as policy,
    ):
        times = []
        for _ in range(30 * HZ):
            started = time.perf_counter()
            policy.step(images, np.zeros(14), "fold the towel")
            times.append(1e3 * (time.perf_counter() - started))
            time.sleep(1 / HZ)
    p50, p99, most = np.percentile(times, [50, 99, 100])
    print(f"step() with three 480x640 cameras: p50 {p50:.3f} ms, p99 {p99:.3f}, max {most:.3f}")


if __name__ == "__main__":
    logging.getLogger("pi0_client").setLevel(logging.ERROR)
    parts = {part.__name__: part for part in (capacity, overhead, failover, step)}
    for name in sys.argv[1:] or parts:
        parts[name]()
