"""Controllers that work through episodes in real time, while their server is updated."""

import contextlib
import itertools
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

from safetensors.torch import load_file, save_file

from pi0_client import Controller
from pi0_client.commands.load import _Arm, made_up_frame
from pi0_demo.simulated_robot import SimulatedRobot
from pi0_model.checkpoint.sources.locate import DEMO, SAVED_WEIGHTS
from testkit.waiting import wait_until


def demo_fine_tune(folder, number):
    """The demo's checkpoint, with one small layer changed by a little that depends on `number`."""
    shutil.copytree(DEMO, folder)
    tensors = load_file(DEMO / SAVED_WEIGHTS)
    (bias,) = (name for name in tensors if name.endswith("action_out_proj.bias"))
    tensors[bias] += number / 4096
    save_file(tensors, folder / SAVED_WEIGHTS)
    return folder


class WorkingRobot:
    """`episodes` has, for each episode, the fingerprints of its chunks."""

    def __init__(self, addresses, hz, **options):
        self.episodes, self.latencies, self._arm = [set()], [], None
        self.controller = Controller(
            addresses, hz, on_chunk=self._note, allow_other_hz=True, **options
        )

    def tick(self):
        if (description := self.controller.description) is None:
            return
        if self._arm is None:
            self._arm, pixels = _Arm(description), made_up_frame(*[description.image_size] * 2)
            self._images = {camera.key: pixels for camera in description.cameras}
        self._arm.follow(self.controller.step(self._images, self._arm.state, "pick up the cube"))

    def take_a_chunk(self):
        chunks = len(self.latencies)
        self.controller.drop_actions()
        while len(self.latencies) == chunks:
            self.controller.wait()
            self.tick()

    def reset(self):
        self.controller.reset(success=True)
        self.episodes.append(set())

    def _note(self, chunk, seconds):
        self.episodes[-1].add(chunk.fingerprint)
        self.latencies.append(seconds)


class DemoRobot(WorkingRobot):
    """It does the demo's task. On made-up frames that policy jumps, and its chunks are dropped."""

    _seeds = itertools.count()

    def __init__(self, addresses, hz, **options):
        super().__init__(addresses, hz, **options)
        self.successes, self._robot = [], SimulatedRobot(next(self._seeds))

    def tick(self):
        robot = self._robot
        action = self.controller.step(robot.frames(), robot.joints(), robot.task)
        robot.hold() if action is None else robot.send(action)
        robot.wait_for_tick()
        if not robot.is_running():
            self.successes.append(robot.has_succeeded())
            super().reset()
            self._robot = SimulatedRobot(next(self._seeds))

    def reset(self):
        """It starts its next episode when it has ended this one."""


class WorkingRobots(contextlib.ExitStack):
    def __init__(self, addresses, hz, **options):
        super().__init__()
        self._addresses, self._hz, self._options, self.robots = addresses, hz, options, []

    def add(self, policy, count, kind=WorkingRobot):
        numbers = range(len(self.robots), len(self.robots) + count)
        for number in numbers:
            robot = kind(
                self._addresses, self._hz, policy=policy, name=f"arm-{number}", **self._options
            )
            self.enter_context(robot.controller)
            self.robots.append(robot)
        return self.robots[-count:]

    def dismiss(self, robots):
        for robot in robots:
            robot.controller.close()
        self.robots = [robot for robot in self.robots if robot not in robots]

    def work_until(self, condition, seconds=120):
        """`condition` is asked on another thread, so that a slow one delays no tick."""
        with ThreadPoolExecutor(1) as thread:
            done, next_tick = thread.submit(wait_until, condition, seconds, 0.1), time.monotonic()
            while not done.done():
                for robot in self.robots:
                    robot.tick()
                next_tick = max(next_tick + 1 / self._hz, time.monotonic())
                time.sleep(max(next_tick - time.monotonic(), 0))
        done.result()

    def work_for(self, seconds):
        ends = time.monotonic() + seconds
        self.work_until(lambda: time.monotonic() > ends)

    def all_have_chunks(self):
        return all(robot.episodes[-1] for robot in self.robots)
