"""Robot units to model units and back, in LeRobot's float32 arithmetic."""

import numpy as np
from numpy.typing import NDArray

from pi0_model.recipe import STATISTICS_FOR, Normalization, Statistics

Floats = NDArray[np.float32]


class Normalizer:
    def __init__(self, mode: Normalization, statistics: Statistics, eps: float) -> None:
        self._mode = mode
        self._eps = np.float32(eps)
        if mode == "identity":
            return
        first, second = (np.array(getattr(statistics, n), np.float32) for n in STATISTICS_FOR[mode])
        self._origin: Floats = first
        self._spread: Floats = second
        self._flat = second == (0 if mode == "mean_std" else first)
        if mode != "mean_std":
            self._spread = np.where(second == first, self._eps, second - first)

    def to_model(self, x: Floats) -> Floats:
        if self._mode == "identity":
            return x
        if self._mode == "mean_std":
            return (x - self._origin) / (self._spread + self._eps)
        scaled: Floats = 2 * (x - self._origin) / self._spread - 1  # type: ignore[assignment]
        return scaled

    def to_robot(self, y: Floats) -> Floats:
        if self._mode == "identity":
            return y
        if self._mode == "mean_std":
            return y * self._spread + self._origin
        return (y + 1) * self._spread / 2 + self._origin

    def undo_to_robot(self, x: Floats) -> Floats:
        """Exactly, which `to_model` does not. A flat dimension gets its training value."""
        if self._mode == "identity":
            return x
        scaled = np.divide(x - self._origin, self._spread, out=np.zeros_like(x), where=~self._flat)
        inverse: Floats = scaled if self._mode == "mean_std" else 2 * scaled - 1
        return inverse


def constant_dimensions(statistics: Statistics) -> dict[int, float]:
    """The dimensions that never moved in training, with the value that each had."""
    constant: dict[int, float] = {}
    if statistics.std and statistics.mean:
        constant |= {i: statistics.mean[i] for i, std in enumerate(statistics.std) if std == 0}
    # Rounding in a running variance can leave a constant dimension a small deviation.
    if statistics.min and statistics.max:
        constant |= {i: low for i, low in enumerate(statistics.min) if low == statistics.max[i]}
    return constant
