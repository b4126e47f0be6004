"""Where the training data lay in each dimension, and how far from there a value can be believed."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pi0_model.recipe import Statistics

Values = NDArray[np.float64]

# A value is far once it is past both of these, counted from the middle of the data.
_FAR_DEVIATIONS, _FAR_HALF_RANGES = 8, 4
# A dimension barely moved if its spread is this many times smaller than the median one.
_NARROW = 10
_SENSOR_NOISE = 1e-3  # of the median spread
_RANGE_MARGIN = 0.1  # of a range's width: quantiles leave some real data outside


@dataclass(frozen=True)
class TrainingRange:
    low: Values
    high: Values
    far_distance: Values  # from the middle
    impossible_distance: Values

    @classmethod
    def of(cls, statistics: Statistics) -> "TrainingRange | None":
        """From the extremes, or else from quantiles, or else three deviations from the mean."""
        pairs = (("min", "max"), ("q01", "q99"), ("q10", "q90"))
        bounds = [(getattr(statistics, low), getattr(statistics, high)) for low, high in pairs]
        known = next((pair for pair in bounds if all(pair)), None)
        far = _FAR_DEVIATIONS * np.array(statistics.std or 0.0)
        if known:
            low, high = np.array(known)
            far = np.maximum(far, _FAR_HALF_RANGES * (high - low) / 2)
        elif statistics.mean and statistics.std:
            low, high = statistics.mean + np.outer((-3, 3), statistics.std)
        else:
            return None
        if not far.any():
            return None
        usual = np.median(far[far > 0])
        # The spread of a joint that barely moved says nothing about where it can be.
        impossible = np.where(far < usual / _NARROW, _NARROW * usual, np.maximum(far, usual))
        return cls(low, high, np.maximum(far, _SENSOR_NOISE * usual), impossible)

    def is_far(self, values: NDArray[Any]) -> NDArray[np.bool_]:
        return self._distance(values) > self.far_distance

    def is_impossible(self, values: NDArray[Any]) -> NDArray[np.bool_]:
        """Too far to be the same joint in the same units."""
        return self._distance(values) > self.impossible_distance

    def is_radians_for_degrees(self, values: NDArray[Any]) -> NDArray[np.bool_]:
        """Radians are never far from data in degrees: they only huddle around zero."""
        outside = self._is_outside(values)
        looks_like_radians = (
            outside.any()
            and np.median(self.high - self.low) > 4 * np.pi
            and np.mean(np.abs(values) <= 2 * np.pi) >= 0.75  # a gripper may have its own units
            and not (outside & self._is_outside(np.degrees(values))).any()
        )
        return outside & bool(looks_like_radians)

    def _is_outside(self, values: NDArray[Any]) -> NDArray[np.bool_]:
        limit = (0.5 + _RANGE_MARGIN) * (self.high - self.low)
        return (self._distance(values) > limit) & (limit > 0)

    def _distance(self, values: NDArray[Any]) -> Values:
        distance: Values = np.abs(values - (self.low + self.high) / 2)
        return distance
