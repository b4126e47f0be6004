"""Live updates and a canary under working robots, over real gRPC. Name parts to run only those."""

import itertools
import logging
import sys
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np

from testkit import modelled, wire
from testkit.policies_file import PoliciesFile, loaded, with_canary
from testkit.server_process import COMMAND, ServerProcess
from testkit.waiting import wait_until
from testkit.working_robots import DemoRobot, WorkingRobot, WorkingRobots, demo_fine_tune

HZ, UPDATES, EPISODE_SECONDS = 50, 50, 4


def update_under_load(title: str, command: tuple[str, ...], robots_each: int, kind: type) -> None:
    """Each update replaces one policy, whose robots then reset, and adds or removes another. The
    robots of a third policy work on throughout."""
    with tempfile.TemporaryDirectory() as scratch:
        folders = [str(demo_fine_tune(Path(scratch, f"v{n}"), n)) for n in range(2 * UPDATES + 2)]
        file, steady = PoliciesFile(Path(scratch, "policies.json")), folders.pop()
        file.write(fold=folders.pop(), steady=steady)
        with (
            ServerProcess("--policies", file.path, "--device", "cpu", command=command) as server,
            WorkingRobots(server.address, HZ) as fleet,
        ):
            folding, _ = (fleet.add(name, robots_each, kind) for name in ("fold", "steady"))
            fleet.work_until(fleet.all_have_chunks)
            seconds, resident_mib = [], []
            for number in range(UPDATES):
                wanted = {"fold": folders.pop(), "steady": steady}
                wanted |= {} if number % 2 else {"visitor": folders.pop()}
                before, started = loaded(server.http), time.monotonic()
                file.write(**wanted)
                fleet.work_until(partial(_has_updated, server, before, wanted))
                seconds.append(time.monotonic() - started)
                while len(loaded(server.http)) > len(wanted):
                    for robot in folding:
                        robot.reset()
                    fleet.work_for(EPISODE_SECONDS)
                resident_mib.append(server.status("VmRSS") / 1024)
            refused = wire.metric(server, "pi0_robots_refused_total")
            counts = [robot.controller.statistics for robot in fleet.robots]

    latencies = [1e3 * latency for robot in fleet.robots for latency in robot.latencies]
    episodes = [episode for robot in fleet.robots for episode in robot.episodes]
    print(
        f"{title}, {len(counts)} robots, {UPDATES} updates of {np.median(seconds):.1f} s each: "
        f"{sum(c.starved_ticks for c in counts)} of {sum(c.ticks for c in counts)} ticks starved; "
        f"{sum(c.dropped_chunks for c in counts)} chunks dropped; {refused:.0f} joins refused; "
        f"latency {np.median(latencies):.0f} ms at p50, {max(latencies):.0f} at most; "
        f"{sum(len(episode) > 1 for episode in episodes)} of {len(episodes)} episodes changed "
        "their checkpoint\n    the server's MiB after every tenth update: "
        + ", ".join(f"{mib:.0f}" for mib in resident_mib[9::10])
    )
    if kind is DemoRobot:
        successes = [success for robot in fleet.robots for success in robot.successes]
        print(f"    {sum(successes)} of {len(successes)} episodes succeeded")


def _has_updated(server: ServerProcess, before: set, wanted: dict) -> bool:
    current = {each for each in loaded(server.http) if each[2] == "current"}
    changed = {name for name, *_ in current - before}
    return "fold" in changed and {name for name, *_ in current} == wanted.keys()


def update_when_full(robots: int = 24) -> None:
    """As many robots as one checkpoint can take. Each starts its next episode in turn."""
    with tempfile.TemporaryDirectory() as scratch:
        file = PoliciesFile(Path(scratch, "policies.json"))
        flags, command = ("--policies", file.write(fold="v1")), modelled.command("h100", still=True)
        with (
            ServerProcess(*flags, command=command) as server,
            WorkingRobots(server.address, HZ) as fleet,
        ):
            fleet.add("fold", robots)
            fleet.work_until(fleet.all_have_chunks)
            file.write(fold="v2")
            fleet.work_until(lambda: len(loaded(server.http)) == 2)
            started, most_waiting = time.monotonic(), 0
            for robot in fleet.robots:
                robot.reset()
                fleet.work_for(EPISODE_SECONDS / 8)
                waiting = sum(not each.controller.statistics.address for each in fleet.robots)
                most_waiting = max(most_waiting, waiting)
            fleet.work_until(fleet.all_have_chunks)
            seconds = time.monotonic() - started
            counts = [robot.controller.statistics for robot in fleet.robots]
    print(
        f"a full server, {robots} robots: "
        f"{sum(robot.episodes == [{'v1'}, {'v2'}] for robot in fleet.robots)} moved at their first "
        f"reset(), within {seconds:.0f} s; at most {most_waiting} waited at once; "
        f"{sum(c.starved_ticks for c in counts)} of {sum(c.ticks for c in counts)} ticks starved"
    )


def canary(robots: int = 200) -> None:
    """The robots take turns, so that one process can run them all."""
    with tempfile.TemporaryDirectory() as scratch:
        file = PoliciesFile(Path(scratch, "policies.json"))
        flags, command = ("--policies", file.write(fold="v1")), modelled.command("zero", still=True)
        with (
            ServerProcess(*flags, command=command) as one,
            ServerProcess(*flags, command=command) as other,
            ExitStack() as controllers,
        ):
            names, fleet = [f"arm-{number}" for number in range(robots)], []
            for name, replica in zip(names, itertools.cycle((one, other))):
                fleet.append(WorkingRobot(replica.address, 1, name=name, stop_and_wait=True))
                controllers.enter_context(fleet[-1].controller)
                fleet[-1].take_a_chunk()
            file.write(fold=with_canary("v1", "v2", 0.1))
            wait_until(lambda: len(loaded(one.http)) == len(loaded(other.http)) == 2)
            for robot in fleet:
                robot.take_a_chunk()
                robot.reset()
                robot.take_a_chunk()
            before, after = (
                {
                    name
                    for name, robot in zip(names, fleet, strict=True)
                    if "v2" in robot.episodes[i]
                }
                for i in (0, 1)
            )
            shares = [
                {n for n in names if wire.describe(each.address, robot=n).fingerprint == "v2"}
                for each in (one, other)
            ]
    print(
        f"a canary of 10%, {robots} robots on two replicas: {len(before)} used it before reset() "
        f"and {len(after)} after; both replicas choose just those: {shares == [after, after]}"
    )


if __name__ == "__main__":
    logging.getLogger("pi0_client").setLevel(logging.ERROR)
    parts = {
        "modelled": partial(
            update_under_load, "modelled", modelled.command("h100", still=True), 6, WorkingRobot
        ),
        "demo": partial(update_under_load, "demo", COMMAND, 2, DemoRobot),
        "full": update_when_full,
        "canary": canary,
    }
    for name in sys.argv[1:] or parts:
        parts[name]()
