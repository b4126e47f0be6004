"""A robot that checks each action of the modelled engine."""

import time

import numpy as np

from testkit.waiting import wait_until

CAMERAS = ("cam_high", "cam_left_wrist", "cam_right_wrist")
IMAGES = dict.fromkeys(CAMERAS, np.zeros((224, 224, 3), np.uint8))
HZ = 5  # declared; the tests tick as fast as chunks allow, and a gap under 1 s is no pause


class Arm:
    """The modelled engine answers (position, identity, ...) with the positions that follow."""

    def __init__(self, policy, identity=0):
        self.policy, self.identity, self.position = policy, identity, 0

    def tick(self, images=IMAGES, prompt="count"):
        action = self.policy.step(images, [self.position, self.identity, *[0] * 12], prompt)
        if action is not None:
            assert action[:2].tolist() == [self.position, self.identity]
            self.position += 1
        return action

    def move(self, steps, **observation):
        goal = self.position + steps
        wait_until(lambda: self.tick(**observation) is not None and self.position == goal)

    def stand_until(self, problem):
        wait_until(lambda: self.tick() is None and problem in self.policy.statistics.problem)

    def tick_for(self, ticks, **observation):
        return [(time.sleep(0.005), self.tick(**observation))[1] for _ in range(ticks)]
