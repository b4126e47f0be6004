"""The rate that a robot really ticks at, which sets how fast its actions move it."""

import logging
import statistics

log = logging.getLogger(__name__)

_WINDOW_SECONDS, _WINDOW_TICKS = 2.0, 5
_TOLERANCE = 1.25


class Pace:
    def __init__(self, declared_hz: float) -> None:
        self._declared = declared_hz
        self._gaps: list[float] = []
        self._seconds = 0.0
        self._ticked_at: float | None = None
        self._acted = self._warned = False
        self.hz: float | None = None

    def record(self, now: float, acted: bool) -> None:
        # A loop may spin while it has no action, and that moves nothing.
        if self._ticked_at is not None and (
            self._acted or now - self._ticked_at > 1 / self._declared
        ):
            self._gaps.append(now - self._ticked_at)
            self._seconds += self._gaps[-1]
        self._ticked_at, self._acted = now, acted
        if self._seconds < _WINDOW_SECONDS or len(self._gaps) < _WINDOW_TICKS:
            return
        self.hz = 1 / max(statistics.median(self._gaps), 1e-6)
        self._gaps, self._seconds = [], 0.0
        if not (self._warned or 1 / _TOLERANCE < self.hz / self._declared < _TOLERANCE):
            self._warned = True
            log.warning(
                "step() is called at %.3g Hz, but hz is %g: the robot moves at the wrong speed, or "
                "gets no action if each gap counts as a pause. A simulator needs stop_and_wait",
                self.hz,
                self._declared,
            )
