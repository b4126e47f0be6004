"""Work for the engine's thread that is no batch, such as one step of starting another engine."""

import math
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field

from pi0_server.batching.admission import SLACK_SHARE

_MODEST_SECONDS = 0.1
_LARGER_SHARE = 0.85  # of a deadline. A full server has no slack within the usual share.
PATIENCE_SECONDS = 10.0


@dataclass(eq=False)
class Slice:
    work: Callable[[], None]
    seconds: float  # an estimate
    arrived: float
    outcome: Future[None] = field(default_factory=Future)
    _most_slack: float = -math.inf

    def may_run(self, slack_seconds: Callable[[float, float], float], now: float) -> bool:
        """`slack_seconds` is the scheduler's.

        After a short wait, it may delay robots a little more. One that does not fit even then must
        still run, so it settles for about the most slack that it has seen.
        """
        waited = now - self.arrived
        slack = slack_seconds(now, SLACK_SHARE if waited < _MODEST_SECONDS else _LARGER_SHARE)
        self._most_slack = max(self._most_slack, slack)
        is_the_best_chance = waited > PATIENCE_SECONDS and slack >= 0.9 * self._most_slack
        return self.seconds <= slack or is_the_best_chance or waited > 2 * PATIENCE_SECONDS

    def run(self) -> None:
        try:
            self.work()
        except Exception as error:
            self.outcome.set_exception(error)
        else:
            self.outcome.set_result(None)
