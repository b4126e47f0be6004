"""Robot units to model units and back, in the arithmetic of the stack that trained the policy."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from pi0_model.recipe import STATISTICS_FOR, Normalization, Recipe, Statistics, Style

Floats = NDArray[np.float32]

_BLOWN_UP = 100
# openpi's quantiles come from a histogram, and its deviations from float32 sums of squares. For a
# constant they are off by up to these parts of its value.
_QUANTILE_ROUNDING, _DEVIATION_ROUNDING = 1e-6, 1e-2


class Normalizer:
    def __init__(
        self, mode: Normalization, statistics: Statistics, eps: float, style: Style
    ) -> None:
        self._mode = mode
        if mode == "identity":
            return
        dtype: Any = np.float64 if style == "openpi" else np.float32
        first, second = (np.array(getattr(statistics, n), dtype) for n in STATISTICS_FOR[mode])
        spread = second if mode == "mean_std" else second - first
        self._origin: NDArray[Any] = first
        self._flat, widened = spread == 0, spread + dtype(eps)
        if style == "openpi":
            self._divisor = self._factor = widened
        elif mode == "mean_std":
            self._divisor, self._factor = widened, spread
        else:
            self._divisor = self._factor = np.where(self._flat, widened, spread)

    def to_model(self, x: NDArray[Any]) -> NDArray[Any]:
        if self._mode == "identity":
            return x
        scaled: NDArray[Any] = (x - self._origin) / self._divisor
        return scaled if self._mode == "mean_std" else 2 * scaled - 1

    def blown_up(self, y: NDArray[Any]) -> list[int]:
        """The dimensions with no spread in the statistics, in which normalised rows do move."""
        if self._mode == "identity":
            return []
        return np.flatnonzero(self._flat & (np.abs(y).max(axis=0) > _BLOWN_UP)).tolist()

    def to_robot(self, y: NDArray[Any]) -> NDArray[Any]:
        if self._mode == "identity":
            return y
        scaled = y if self._mode == "mean_std" else (y + 1) / 2
        x: NDArray[Any] = scaled * self._factor + self._origin
        return x

    def undo_to_robot(self, x: NDArray[Any]) -> NDArray[Any]:
        """Exactly, which `to_model` may not. A flat dimension gets its training value."""
        if self._mode == "identity":
            return x
        scaled = np.divide(x - self._origin, self._factor, out=np.zeros_like(x), where=~self._flat)
        inverse: NDArray[Any] = scaled if self._mode == "mean_std" else 2 * scaled - 1
        return inverse


def pinned_state(recipe: Recipe) -> dict[int, float]:
    """The selected entries whose training value the model is shown, whatever a robot sends."""
    is_normalized = recipe.model_sees_state and recipe.state_normalization != "identity"
    pins = recipe.pin_constant_state and is_normalized and not recipe.raw_units
    return constant_dimensions(recipe.state_statistics) if pins else {}


def constant_dimensions(statistics: Statistics) -> dict[int, float]:
    """The dimensions that never moved in training, with the value that each had."""
    constant: dict[int, float] = {}
    if statistics.std and statistics.mean:
        constant |= {i: statistics.mean[i] for i, std in enumerate(statistics.std) if std == 0}
    # Rounding in a running variance can leave a constant dimension a small deviation.
    if statistics.min and statistics.max:
        constant |= {i: low for i, low in enumerate(statistics.min) if low == statistics.max[i]}
    elif statistics.q01 and statistics.q99 and statistics.std:
        # Equal quantiles alone do not tell: a gripper may be shut for 99% of the data.
        columns = zip(statistics.q01, statistics.q99, statistics.std, strict=True)
        constant |= {
            i: low
            for i, (low, high, std) in enumerate(columns)
            if high - low <= _QUANTILE_ROUNDING * abs(low) and std <= _DEVIATION_ROUNDING * abs(low)
        }
    return constant
