"""Work for the engine's thread that is no batch, such as one step of starting another engine."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field


@dataclass(eq=False)
class Slice:
    work: Callable[[], None]
    seconds: float  # an estimate
    outcome: Future[None] = field(default_factory=Future)

    def fits(self, slack: float) -> bool:
        """One that takes no time makes no robot later, even on an overloaded device."""
        return self.seconds <= max(slack, 0)

    def run(self) -> None:
        try:
            self.work()
        except Exception as error:
            self.outcome.set_exception(error)
        else:
            self.outcome.set_result(None)
