"""Real-time chunking: steering a new chunk toward what is left of the previous one."""

import math
from typing import NamedTuple

import numpy as np

from pi0_model.recipe import RtcSchedule
from pi0_model.transforms.normalization import Floats


class Guide(NamedTuple):
    """Always of full size, so that robots with and without one share a batch and a graph."""

    target: Floats  # [horizon, action width], normalised
    weights: Floats  # [horizon]; in trained mode, 1 on the clamped rows

    @property
    def held_rows(self) -> int:
        """How many of the first rows are held to the target with full weight."""
        return int(np.count_nonzero(self.weights == 1))


def make_guide(target: Floats, weights: Floats, horizon: int, width: int) -> Guide:
    guide = Guide(np.zeros((horizon, width), np.float32), np.zeros(horizon, np.float32))
    guide.target[: len(target), : target.shape[1]] = target
    guide.weights[: len(weights)] = weights
    return guide


def step_weights(schedule: RtcSchedule, delay: int, end: int) -> Floats:
    """For the first `end` steps: 1 on those that will have run by the time the chunk arrives."""
    start = min(delay, end)
    weights = np.ones(end, np.float32)
    fade = (end - np.arange(start, end)) / (end - start + 1)
    if schedule == "linear":
        weights[start:] = fade
    elif schedule == "exp":
        weights[start:] = fade * np.expm1(fade) / (math.e - 1)
    elif schedule == "zeros":
        weights[start:] = 0
    return weights


def guidance_gain(time: float, most: float) -> float:
    return most if time == 1 else min(most, (time**2 + (1 - time) ** 2) / (time * (1 - time)))
