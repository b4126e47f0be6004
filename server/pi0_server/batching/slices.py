"""Work for the engine's thread that is no batch, such as one step of starting another engine."""

import math
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field

# A slice waits this many times its own length for slack, so those that find none take at most 4% of
# the device.
PATIENCE = 25


@dataclass(eq=False)
class Slice:
    work: Callable[[], None]
    seconds: float  # an estimate
    arrived: float
    outcome: Future[None] = field(default_factory=Future)
    _most_slack: float = -math.inf

    def may_run(self, slack: float, now: float) -> bool:
        """One that never fits must still run, so it settles for the most slack it has seen."""
        waited, patience = now - self.arrived, PATIENCE * self.seconds
        self._most_slack = max(self._most_slack, slack)
        is_the_best_chance = waited > patience and slack >= 0.9 * self._most_slack
        return self.seconds <= slack or is_the_best_chance or waited > 2 * patience

    def run(self) -> None:
        try:
            self.work()
        except Exception as error:
            self.outcome.set_exception(error)
        else:
            self.outcome.set_result(None)
