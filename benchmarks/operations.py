"""How soon a hold stops a fleet, and what recording adds to `step`. It takes about 50 s.

The servers are real processes around an engine that only waits; all else is measured.
"""

import logging
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np

from pi0_client import Controller
from pi0_client.commands.fleet import Fleet
from pi0_client.credentials import ANONYMOUS
from testkit import modelled
from testkit.server_process import ServerProcess

CAMERAS = ("cam_high", "cam_left_wrist", "cam_right_wrist")
HZ, ROBOTS, HOLDS, STEP_SECONDS = 50, 24, 5, 12


class Arm:
    def __init__(self, policy, height, width):
        self.policy, self.state, self.moved_at = policy, np.zeros(14, np.float32), 0.0
        self.frames = {c: np.random.randint(0, 256, (height, width, 3), np.uint8) for c in CAMERAS}

    def tick(self):
        """Return the seconds that `step` took."""
        for frame in self.frames.values():
            frame[0, 0] = np.random.randint(0, 256, 3)  # or the camera would count as frozen
        started = time.perf_counter()
        action = self.policy.step(self.frames, self.state, "count")
        seconds = time.perf_counter() - started
        if action is not None:
            self.state[0], self.moved_at = action[0] + 1, time.monotonic()
        return seconds


def run(arms, seconds):
    durations, started = [], time.monotonic()
    for tick in range(1, round(seconds * HZ) + 1):
        durations += [arm.tick() for arm in arms]
        time.sleep(max(started + tick / HZ - time.monotonic(), 0))
    return 1e3 * np.array(durations)


def time_steps(address, record):
    with Controller(address, HZ, record=record) as policy:
        arm = Arm(policy, 480, 640)
        run([arm], 1)
        ms, counts = run([arm], STEP_SECONDS), policy.statistics
    size = sum(file.stat().st_size for file in Path(record).iterdir()) if record else 0
    print(
        f"step, three VGA cameras, recording {'on' if record else 'off'}: "
        f"p50 {np.median(ms):.3f} ms, p99 {np.quantile(ms, 0.99):.3f} ms, max {ms.max():.3f} ms; "
        f"{counts.chunks} chunks, {size / 1e6:.1f} MB, {counts.dropped_records} entries dropped"
    )


def time_holds(servers):
    """From just before the order is sent, which is earlier than its arrival."""
    addresses = [server.address for server in servers]
    with ExitStack() as stack, ThreadPoolExecutor(1) as operator:
        fleet = stack.enter_context(closing(Fleet(addresses, ANONYMOUS, 3)))
        policies = [stack.enter_context(Controller(addresses, HZ)) for _ in range(ROBOTS)]
        arms = [Arm(policy, 224, 224) for policy in policies]
        for _ in range(HOLDS):
            resuming = operator.submit(fleet.order, False, None)
            run(arms, 1.5)
            resuming.result()
            sent_at = time.monotonic()
            moving = sum(arm.moved_at > sent_at - 0.1 for arm in arms)
            holding, all_held_at = operator.submit(fleet.order, True, None), np.inf
            for _ in range(HZ // 2):
                run(arms, 1 / HZ)
                if all(policy.statistics.held for policy in policies):
                    all_held_at = min(all_held_at, time.monotonic())
            last_action = max(arm.moved_at for arm in arms)
            print(
                f"hold, {moving} of {ROBOTS} robots moving: the last action came after "
                f"{1e3 * (last_action - sent_at):.0f} ms, all were seen held after "
                f"{1e3 * (all_held_at - sent_at):.0f} ms, and "
                f"{sum(robot.confirmed for robot in holding.result().robots)} confirmed"
            )
        servers[0].process.kill()
        run(arms, 2)
        moved = sum(arm.moved_at > last_action for arm in arms)
        there = sum(policy.statistics.address == addresses[1] for policy in policies)
        print(f"with one replica killed: {there} robots are on the other, and {moved} have moved")


def main():
    logging.getLogger("pi0_client").setLevel(logging.ERROR)
    servers = [ServerProcess(command=modelled.command("zero")) for _ in range(2)]
    with servers[0], servers[1], tempfile.TemporaryDirectory() as folder:
        time_steps(servers[0].address, None)
        time_steps(servers[0].address, folder)
        time_holds(servers)


if __name__ == "__main__":
    main()
