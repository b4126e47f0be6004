"""One episode of the task in real time, behind the calls that a real robot's driver has."""

import time

from pi0_demo.cameras import photograph
from pi0_demo.world import HZ, Array, Outcome, World


class SimulatedRobot:
    def __init__(self, seed: int, film: list[World] | None = None) -> None:
        self._world, self._film = World.start([seed]), film
        self._target = self.joints()
        self._next_tick = time.monotonic()
        self.task = self._world.prompt(0)

    @property
    def outcome(self) -> Outcome:
        return Outcome(self._world.outcome[0])

    def is_running(self) -> bool:
        return self.outcome == Outcome.RUNNING

    def has_succeeded(self) -> bool:
        return self.outcome == Outcome.SUCCESS

    def frames(self) -> dict[str, Array]:
        return {camera: frames[0] for camera, frames in photograph(self._world).items()}

    def joints(self) -> Array:
        joints: Array = self._world.state[0]
        return joints

    def send(self, action: Array) -> None:
        self._target = action

    def hold(self) -> None:
        self._target = self.joints()

    def wait_for_tick(self) -> None:
        self._world.step(self._target[None])
        if self._film is not None:
            self._film.append(self._world.copy([0]))
        # Ticks that were missed are not made up: a burst of them would empty the buffer.
        self._next_tick = max(self._next_tick + 1 / HZ, time.monotonic())
        time.sleep(max(self._next_tick - time.monotonic(), 0))
