"""How near a policy's chunks are to the recorded actions. Arrays in, arrays out."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

_LEAST_SHARE = 0.25  # of the usual joint's motion; one that moves less is judged against this
_LEAST_MOMENTS, _STANDARD_ERRORS = 16, 3.5


@dataclass(frozen=True)
class Score:
    nearest: Array  # [moments, steps, joints]: of each moment's samples, the one nearest the record
    recorded: Array  # the same shape
    error: Array  # [joints]: the mean absolute difference, in robot units
    still_error: Array  # [joints]: the same for a robot that stays at its first recorded action
    ratios: Array  # [joints]: the first as a share of the second
    moment_ratios: Array  # [moments]: the same share, as a mean over the joints

    @property
    def ratio(self) -> float:
        return float(self.ratios.mean())


def score(samples: Array, futures: Sequence[Array], ranges: Array, speed: float = 1.0) -> Score:
    """samples: [moments, samples, horizon, joints]. `ranges` is each joint's, in robot units.

    A task can often be done in several ways, so only the nearest of a moment's samples counts.
    With `speed`, each step of a chunk is taken to last that many recorded frames.
    """
    frames = min(samples.shape[2], *(len(future) for future in futures))
    times = np.arange(frames)
    times = times[times <= (samples.shape[2] - 1) * speed]
    recorded = np.stack([future[times] for future in futures])
    before, share = np.divmod(times / speed, 1)
    rows = before.astype(int)
    after = samples[:, :, np.minimum(rows + 1, samples.shape[2] - 1)]
    samples = samples[:, :, rows] * (1 - share[:, None]) + after * share[:, None]

    still_error = np.abs(recorded - recorded[:, :1]).mean((0, 1))
    usual_motion = max(float(np.mean(still_error / ranges)), 0.01)
    scale = np.maximum(still_error, _LEAST_SHARE * usual_motion * ranges)
    errors = np.abs(samples - recorded[:, None]).mean(2)  # [moments, samples, joints]
    chosen = np.arange(len(samples)), (errors / scale).sum(-1).argmin(1)
    error = errors[chosen].mean(0)
    return Score(
        samples[chosen],
        recorded,
        error,
        still_error,
        error / scale,
        (errors[chosen] / scale).mean(1),
    )


def is_surely_better(one: Score, other: Score) -> bool:
    """A paired t-test over the moments, for a gain that is small but steady."""
    gains = np.log((other.moment_ratios + 1e-6) / (one.moment_ratios + 1e-6))
    if len(gains) < _LEAST_MOMENTS or one.ratio >= other.ratio:
        return False
    return bool(gains.mean() > _STANDARD_ERRORS * gains.std(ddof=1) / len(gains) ** 0.5)


def restlessness(frames: Sequence[Array]) -> float:
    """How far a typical pixel strays from its usual value, of 255. A fixed camera's hardly does."""
    step = max(len(frames[0]) // 32, 1)
    pixels = np.array([frame[::step, ::step] for frame in frames], np.float32)
    return float(np.median(np.abs(pixels - np.median(pixels, axis=0)).mean((0, 3))))


def joint_ranges(futures: Sequence[Array]) -> Array:
    """A joint that barely moves gets the usual range, since its own is only its sensor's noise."""
    ranges = np.ptp(np.concatenate(futures), axis=0)
    usual = np.median(ranges[ranges > 0]) if ranges.any() else 1.0
    return np.asarray(np.where(ranges < usual / 100, usual, ranges))
