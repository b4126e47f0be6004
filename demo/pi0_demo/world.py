"""The task: take the named puck off a moving belt, and bring it round a wall to the tray.

The table is the unit square, with y pointing away from the robot. A `World` holds any number of
episodes, which step together.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

HZ = 50
FIRST_TRAINING_SEED = 2**40  # episodes below it were never trained on
COLOURS = ("red", "green", "blue")
PROMPTS = ("fetch the {} puck", "bring the {} one", "get {}")

BELT_EDGE, BELT_SPEED, LANES = 0.6, 0.15, (0.68, 0.8, 0.92)
WALL_CENTRE, WALL_HALF_SIZE = (0.5, 0.4), (0.1, 0.02)
TRAY_CENTRE, TRAY_RADIUS = (0.5, 0.1), 0.08
PUCK_RADIUS, GRIPPER_RADIUS, GRASP_REACH = 0.04, 0.025, 0.05
PUCK_OPENING = 0.4  # where the fingers stop on a puck; 1 is open
_TOP_SPEED, _FINGER_SPEED, _TIME_LIMIT = 2.5, 10.0, 6.0


class Outcome(IntEnum):
    RUNNING = 0
    SUCCESS = 1
    HIT_THE_WALL = 2
    WRONG_PUCK = 3
    DROPPED = 4
    TOO_LATE = 5


@dataclass
class World:
    """Each array's first axis is the episode."""

    gripper: Array  # [n, 2]
    opening: Array
    pucks: Array  # [n, colours, 2]
    wanted: Array  # an index into COLOURS
    wording: Array  # an index into PROMPTS
    holding: Array
    ticks: Array  # until the outcome
    outcome: Array

    @classmethod
    def start(cls, seeds: Sequence[int]) -> "World":
        draws = np.array([np.random.default_rng(seed).random(13) for seed in seeds])
        lanes = np.array(LANES)[draws[:, :3].argsort(1)] + 0.02 * (draws[:, 3:6] - 0.5)
        zeros = np.zeros(len(draws), int)
        return cls(
            gripper=np.add(TRAY_CENTRE, 0.08 * (draws[:, 9:11] - 0.5)),
            opening=np.ones(len(draws)),
            pucks=np.stack([0.06 + 0.38 * draws[:, 6:9], lanes], axis=-1),
            wanted=(draws[:, 11] * len(COLOURS)).astype(int),
            wording=(draws[:, 12] * len(PROMPTS)).astype(int),
            holding=zeros.astype(bool),
            ticks=zeros.copy(),
            outcome=zeros.copy(),
        )

    def __len__(self) -> int:
        return len(self.gripper)

    def copy(self, episodes: Array | list[int]) -> "World":
        return World(*(getattr(self, field.name)[episodes] for field in fields(self)))

    @property
    def state(self) -> Array:
        """What the robot senses of itself: x, y and the fingers' opening."""
        return np.column_stack([self.gripper, self.opening]).astype(np.float32)

    @property
    def wanted_puck(self) -> Array:
        return self.pucks[np.arange(len(self)), self.wanted]

    @property
    def running(self) -> Array:
        running: Array = self.outcome == Outcome.RUNNING
        return running

    def prompt(self, episode: int) -> str:
        return PROMPTS[self.wording[episode]].format(COLOURS[self.wanted[episode]])

    def step(self, actions: Array) -> None:
        """actions: [n, 3], where the state should go. The state itself holds still."""
        move = actions[:, :2].clip(0, 1) - self.gripper
        move *= np.minimum(1, _TOP_SPEED / HZ / (length(move) + 1e-9))[:, None]
        self.gripper = self.gripper + move
        self.pucks[..., 0] += BELT_SPEED / HZ * (self.pucks[..., 1] > BELT_EDGE)

        squeeze = (actions[:, 2].clip(0, 1) - self.opening).clip(
            -_FINGER_SPEED / HZ, _FINGER_SPEED / HZ
        )
        opening, was_holding = self.opening + squeeze, self.holding
        closes = (self.opening > PUCK_OPENING) & (opening <= PUCK_OPENING)
        reached = length(self.pucks - self.gripper[:, None]) < GRASP_REACH
        grasps = closes & reached[np.arange(len(self)), self.wanted]
        self.holding = (was_holding | grasps) & (opening <= PUCK_OPENING + 1e-6)
        self.opening = np.where(self.holding, PUCK_OPENING, opening)
        self.pucks[self.holding, self.wanted[self.holding]] = self.gripper[self.holding]

        self.ticks += self.running
        puck = self.wanted_puck
        for outcome, happened in (
            (Outcome.HIT_THE_WALL, distance_to_wall(self.gripper) < GRIPPER_RADIUS),
            (Outcome.WRONG_PUCK, closes & ~grasps & reached.any(1)),
            (Outcome.SUCCESS, length(puck - TRAY_CENTRE) < TRAY_RADIUS),
            (Outcome.DROPPED, ~self.holding & (puck[:, 1] < BELT_EDGE)),
            (Outcome.TOO_LATE, (puck[:, 0] > 1) | (self.ticks >= _TIME_LIMIT * HZ)),
        ):
            self.outcome[self.running & happened] = outcome


def length(vectors: Array) -> Array:
    lengths: Array = np.sqrt(vectors[..., 0] ** 2 + vectors[..., 1] ** 2)
    return lengths


def distance_to_wall(points: Array) -> Array:
    return length(np.maximum(np.abs(points - WALL_CENTRE) - WALL_HALF_SIZE, 0))
