"""The rate at which actions are handed out, which sets how fast they move the robot."""

import logging
import math
import statistics

log = logging.getLogger(__name__)

_JITTER_TICKS = 1.5  # how early an action may be taken: a late tick is followed by a short one
_CLOCK_ERROR = 1.02  # a loop may run this much faster than it says, such as 33 ms for 30 Hz
_PAUSE_SECONDS, _PAUSE_TICKS = 0.25, 5  # a longer gap between ticks than both is a pause
_WINDOW_SECONDS, _WINDOW_TICKS = 2.0, 5
_TOLERANCE = 1.25


class Pace:
    def __init__(self, declared_hz: float) -> None:
        self._declared = declared_hz
        self._scheduled = -math.inf  # the next action's time, if none is ever taken early
        self._gaps: list[float] = []
        self._seconds = 0.0
        self._ticked_at: float | None = None
        self._had_actions = self._warned = False
        self.hz: float | None = None  # as measured

    @property
    def next_action_at(self) -> float:
        return self._scheduled - _JITTER_TICKS / self._declared

    def is_pause(self, now: float) -> bool:
        longest_gap = max(_PAUSE_SECONDS, _PAUSE_TICKS / self._declared)
        return self._ticked_at is not None and now - self._ticked_at > longest_gap

    def discount_wait(self, seconds: float) -> None:
        """Time that the robot spent at rest, waiting for its chunk, is no pause."""
        if self._ticked_at is not None:
            self._ticked_at += seconds

    def record_action(self, now: float) -> None:
        self._scheduled = max(self._scheduled, now) + 1 / (_CLOCK_ERROR * self._declared)

    def record_tick(self, now: float, has_actions: bool) -> None:
        # A loop may spin while it has no action, and that moves nothing.
        if self._ticked_at is not None and (
            self._had_actions or now - self._ticked_at > 1 / self._declared
        ):
            self._gaps.append(now - self._ticked_at)
            self._seconds += self._gaps[-1]
        self._ticked_at, self._had_actions = now, has_actions
        if self._seconds >= _WINDOW_SECONDS and len(self._gaps) >= _WINDOW_TICKS:
            self._measure()

    def _measure(self) -> None:
        self.hz = 1 / max(statistics.median(self._gaps), 1e-6)
        self._gaps, self._seconds = [], 0.0
        if not (self._warned or 1 / _TOLERANCE < self.hz / self._declared < _TOLERANCE):
            self._warned = True
            log.warning(
                "step() is called at %.3g Hz, but hz is %g. A slower loop moves the robot slowly, "
                "and a faster one gets None between its actions. A simulator needs stop_and_wait",
                self.hz,
                self._declared,
            )
