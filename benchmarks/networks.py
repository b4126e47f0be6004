"""Robots with default settings on poor links, over real gRPC. Name parts to run only those.

    python -m benchmarks.networks [late] [jitter] [bandwidth]

`late` serves the demo policy. The others use the modelled engine, with three 224 px cameras.
"""

import logging
import sys
from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from pi0_client import Controller
from pi0_client.commands.load import run_load
from pi0_client.commands.relay import Faults, Relay
from pi0_demo.simulated_robot import SimulatedRobot
from pi0_demo.world import HZ, Outcome, length
from testkit import modelled
from testkit.server_process import ServerProcess

EPISODES, DEMO_ROBOTS, ROBOTS, SECONDS = 200, 10, 8, 30


def run_episodes(address, seeds):
    """For each: its outcome, and its longest step at a change of chunk and anywhere."""
    new_chunks, results = [], []
    with Controller(address, HZ, on_chunk=lambda *_: new_chunks.append(len(path))) as policy:
        while seeds:
            robot, path = SimulatedRobot(seeds.popleft()), []
            new_chunks.clear()
            policy.reset()
            while robot.is_running():
                action = policy.step(robot.frames(), robot.joints(), robot.task)
                robot.hold() if action is None else robot.send(action)
                path.append((robot.joints() if action is None else action)[:2])
                robot.wait_for_tick()
            steps = length(np.diff(path, axis=0, prepend=path[:1]))
            results.append((robot.outcome, steps[new_chunks].max(initial=0), steps.max()))
    return results


def late():
    with ServerProcess("--checkpoint", "demo", "--max-batch", 8) as server:
        for latest in (0.4, 1.0):
            faults, seeds = Faults(late_share=0.2, late_by=(0.3, latest)), deque(range(EPISODES))
            with Relay(server.address, faults) as relay, ThreadPoolExecutor(DEMO_ROBOTS) as threads:
                robots = [
                    threads.submit(run_episodes, relay.address, seeds) for _ in range(DEMO_ROBOTS)
                ]
                outcomes, at_change, anywhere = zip(
                    *(e for r in robots for e in r.result()), strict=True
                )
            counts = Counter(outcomes)
            print(
                f"a fifth 300 to {1e3 * latest:.0f} ms late: {counts[Outcome.SUCCESS]} of "
                f"{len(outcomes)} succeed, {counts[Outcome.HIT_THE_WALL]} hit the wall; longest "
                f"step {max(at_change):.3f} at a new chunk, {max(anywhere):.3f} anywhere"
            )


def fleets(*conditions):
    command = modelled.command("h100", still=True)
    with ServerProcess(command=command) as first, ServerProcess(command=command) as second:
        for label, faults, replicas in conditions:
            with Relay([first.address, second.address][:replicas], faults) as relay:
                report = run_load(relay.addresses, ROBOTS, HZ, SECONDS)
            print(f"{label}, {replicas} replicas: {report}", flush=True)


def jitter():
    fleets(("5 to 150 ms each way", Faults(jitter=(0.005, 0.15)), 2))


def bandwidth():
    caps = [(1000, 1), (50, 1), (50, 2), (20, 1), (20, 2)]
    fleets(*((f"{cap} Mbit/s", Faults(megabits=cap), replicas) for cap, replicas in caps))


if __name__ == "__main__":
    logging.getLogger("pi0_client").setLevel(logging.ERROR)
    parts = {part.__name__: part for part in (late, jitter, bandwidth)}
    for name in sys.argv[1:] or parts:
        parts[name]()
