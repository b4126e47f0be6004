"""Scripted demonstrations. Each picks its own side of the wall, each way, and its own pace."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, fields

import numpy as np

from pi0_demo import world as w
from pi0_demo.cameras import photograph
from pi0_demo.world import FIRST_TRAINING_SEED, HZ, Array, World, length
from pi0_model.training.batches import Example

_EPISODES_AT_ONCE, _TICKS, _KEPT_SHARE = 2048, 200, 0.04


@dataclass
class Script:
    passes_at: Array  # [n, 2]: the x at which it passes the wall, going out and coming back
    speed: Array
    velocity: Array  # [n, 2]
    grip: Array

    @classmethod
    def draw(cls, episodes: int, random: np.random.Generator) -> "Script":
        swings = random.choice([-1, 1], (episodes, 2)) * random.uniform(0.21, 0.27, (episodes, 2))
        speeds = random.uniform(0.75, 1.0, episodes)
        return cls(w.WALL_CENTRE[0] + swings, speeds, np.zeros((episodes, 2)), np.ones(episodes))

    def copy(self, episodes: Array) -> "Script":
        return Script(*(getattr(self, field.name)[episodes] for field in fields(self)))

    def act(self, world: World) -> Array:
        back, here = world.holding, world.gripper
        ahead = np.where(back, -1, 1)
        to_goal = np.where(back[:, None], w.TRAY_CENTRE, world.wanted_puck) - here
        distance = length(to_goal)
        homing = to_goal * np.minimum(self.speed / (distance + 1e-9), 7)[:, None]
        homing[:, 0] += w.BELT_SPEED * ~back

        past_wall = ahead * (here[:, 1] - w.WALL_CENTRE[1])
        aside = np.where(back, self.passes_at[:, 1], self.passes_at[:, 0]) - here[:, 0]
        rounding = np.column_stack([aside, ahead * np.maximum(-0.04 - past_wall / 2, 0.04)])
        rounding *= (self.speed / length(rounding))[:, None]
        share = (past_wall / 0.1).clip(0, 1)[:, None]
        self.velocity += 0.25 * (share * homing + (1 - share) * rounding - self.velocity)

        closing = back | ((distance < 0.025) & (world.opening > w.PUCK_OPENING))
        self.grip = (self.grip + np.where(closing, -0.11, 0.11)).clip(0, 1)
        return np.column_stack([here + self.velocity / HZ, self.grip])


def batches(size: int, horizon: int, seed: int = 0) -> Iterator[list[Example]]:
    """Endless, and never the same episode twice."""
    random = np.random.default_rng(seed)
    for first in itertools.count(FIRST_TRAINING_SEED, _EPISODES_AT_ONCE):
        world, script = _visited_states(range(first, first + _EPISODES_AT_ONCE), random)
        future = world.copy(np.arange(len(world)))
        actions = np.empty((len(world), horizon, 3), np.float32)
        for tick in range(horizon):
            actions[:, tick] = script.act(future)
            future.step(actions[:, tick])
        order = random.permutation(len(world))
        for rows in order[: len(order) // size * size].reshape(-1, size):
            seen = world.copy(rows)
            images, states = photograph(seen), seen.state
            yield [
                Example(
                    {c: f[i] for c, f in images.items()}, states[i], seen.prompt(i), actions[row]
                )
                for i, row in enumerate(rows)
            ]


def _visited_states(seeds: range, random: np.random.Generator) -> tuple[World, Script]:
    """Moments from episodes with pauses, pushes and slips, so that the policy learns to recover."""
    world, count = World.start(seeds), len(seeds)
    script, on_belt = Script.draw(count, random), world.pucks.copy()
    push, resumes = np.zeros((count, 2)), random.integers(0, 15, count)
    clumsiness = random.choice([0, 0.02, 0.06], (count, 1))
    worlds, scripts = [], []
    for tick in range(_TICKS):
        kept = np.flatnonzero(world.running & (random.random(count) < _KEPT_SHARE))
        worlds.append(world.copy(kept))
        scripts.append(script.copy(kept))

        pauses = random.random(count) < 0.002
        resumes[pauses] = tick + random.integers(5, 25, pauses.sum())
        moving = (tick >= resumes)[:, None]
        push = 0.9 * push + clumsiness * random.standard_normal((count, 2))
        actions = script.act(world)
        actions[:, :2] += push / HZ
        script.velocity *= moving
        world.step(np.where(moving, actions, world.state))

        on_belt[..., 0] += w.BELT_SPEED / HZ
        slips = world.holding & (world.gripper[:, 1] > 0.4) & (random.random(count) < 0.004)
        world.holding[slips], world.opening[slips], script.grip[slips] = False, 0, 0
        world.pucks[slips] = on_belt[slips]
    return (
        World(*(np.concatenate([getattr(x, f.name) for x in worlds]) for f in fields(World))),
        Script(*(np.concatenate([getattr(x, f.name) for x in scripts]) for f in fields(Script))),
    )
