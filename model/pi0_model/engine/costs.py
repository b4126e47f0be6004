"""What each bucket has lately cost, for the scheduler."""

import statistics
from collections import deque
from collections.abc import Callable

from pi0_model.engine.buckets import Bucket

_SAMPLES = 7


class CostTable:
    """One thread records; any may read."""

    def __init__(self, image_tokens: int, varies: bool = False) -> None:
        """If the work itself `varies`, a slow run is no outlier, and the slowest one counts."""
        self._pick: Callable[[deque[float]], float] = max if varies else statistics.median_low
        self._image_tokens = image_tokens
        self._samples: dict[Bucket, deque[float]] = {}
        self._seconds: dict[Bucket, float] = {}

    def record(self, bucket: Bucket, seconds: float) -> None:
        samples = self._samples.setdefault(bucket, deque(maxlen=_SAMPLES))
        samples.append(seconds)
        self._seconds[bucket] = self._pick(samples)

    def keep_quickest(self) -> None:
        """For when each bucket's runs all did equal work, so the slower ones were disturbed."""
        for bucket, samples in self._samples.items():
            self._seconds[bucket] = min(samples)
            self._samples[bucket] = deque([min(samples)], maxlen=_SAMPLES)

    def seconds(self, bucket: Bucket) -> float:
        """A bucket that has not run yet is scaled from the nearest one that has."""
        if bucket in self._seconds:
            return self._seconds[bucket]
        tokens = self._tokens(bucket)
        nearest = min(list(self._seconds), key=lambda known: abs(self._tokens(known) - tokens))
        return self._seconds[nearest] * tokens / self._tokens(nearest)

    def _tokens(self, bucket: Bucket) -> int:
        return bucket.batch * (bucket.cameras * self._image_tokens + bucket.text)
