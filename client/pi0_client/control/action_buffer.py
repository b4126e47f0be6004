"""Which action comes next, and when to ask for more. Pure logic: the time is passed in."""

import math
import statistics
from collections import deque
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Actions = NDArray[np.float32]

_DELAY_WINDOW = 10  # chunks
_SPARE_STEPS = 2
_PAUSE_SECONDS, _PAUSE_TICKS = 0.25, 5  # a longer gap between ticks than both is a pause


@dataclass(frozen=True, eq=False)
class Ticket:
    """One request. Row 0 of its chunk is for the tick on which it was issued."""

    executed: int  # actions handed out before that tick
    issued_at: float
    leftover: Actions
    delay_steps: int
    deadline: float | None  # when its chunk is needed; None if the robot stops for each one


class ActionBuffer:
    """Each tick: `begin_tick`, then `issue` if a request `is_due`, then `pop`."""

    def __init__(self, hz: float, horizon: int, replan_after: int, stop_and_wait: bool) -> None:
        self._hz = hz
        self._horizon = horizon
        self.replan_after = replan_after
        self._stop_and_wait = stop_and_wait
        self._actions: Actions = np.empty((0, 0), np.float32)
        self._executed = 0
        self._ticked_at: float | None = None
        self._delays: deque[float] = deque(maxlen=_DELAY_WINDOW)
        self._latest: deque[float] = deque(maxlen=5)  # delays again, to tell what is stale
        self.ticket: Ticket | None = None  # the only one whose chunk will be accepted
        self.in_motion = False  # a chunk has come since the last clear, so None would be starving

    def __len__(self) -> int:
        return len(self._actions)

    @property
    def delay_steps(self) -> int | None:
        """The longest recent wait for a chunk, unless that was a lone spike."""
        if not self._delays:
            return None
        *others, longest = sorted(self._delays)
        if len(others) > 1 and longest > 2 * others[-1]:
            longest = others[-1]
        return math.ceil(longest * self._hz)

    def clear(self) -> None:
        self._actions, self.ticket, self.in_motion = self._actions[:0], None, False

    def begin_tick(self, now: float) -> None:
        gap = 0.0 if self._ticked_at is None else now - self._ticked_at
        self._ticked_at = now
        # A simulator's world stands still between ticks; a robot's does not.
        if not self._stop_and_wait and gap > max(_PAUSE_SECONDS, _PAUSE_TICKS / self._hz):
            self.clear()

    def excuse(self, seconds: float) -> None:
        """Time that the robot spent at rest, waiting for its chunk, is no pause."""
        if self._ticked_at is not None:
            self._ticked_at += seconds

    def is_due(self) -> bool:
        return self.ticket is None and len(self) <= self._reserve()

    def issue(self, now: float) -> Ticket:
        left = len(self)
        delay = self.delay_steps
        if delay is None:  # too low a guess gives a jump; too high a one only commits for longer
            delay = max(left // 2, math.ceil(sum(self._latest) * self._hz))
        # A robot at rest is not harmed by waiting, so it does not push ahead of those that move.
        can_wait = left if self.in_motion else self._horizon - self.replan_after
        deadline = None if self._stop_and_wait else now + can_wait / self._hz
        self.ticket = Ticket(self._executed, now, self._actions, min(delay, left), deadline)
        return self.ticket

    def forget(self, ticket: Ticket) -> None:
        """Its chunk will never come."""
        if ticket is self.ticket:
            self.ticket = None

    def splice(self, ticket: Ticket, chunk: Actions, arrived_at: float) -> bool:
        """Go on with `chunk` from the step that the robot has really reached, if it is fresh."""
        delay, is_current = arrived_at - ticket.issued_at, ticket is self.ticket
        self.forget(ticket)
        usual = math.inf
        if self._latest:  # the first chunk may have waited for a warm-up, so it is no estimate
            usual = statistics.median_low(self._latest)
            self._delays.append(delay)
        self._latest.append(delay)
        stale = delay > max(self._horizon / self._hz, 3 * usual) and not self._stop_and_wait
        if stale or not is_current:
            return False
        end = self.replan_after if self._stop_and_wait else None
        self._actions = chunk[self._executed - ticket.executed : end]
        self.in_motion = not self._stop_and_wait
        return True

    def pop(self) -> Actions | None:
        if not len(self):
            return None
        action, self._actions = self._actions[0], self._actions[1:]
        self._executed += 1
        return np.array(action)  # the caller may scale it in place while the rest is being sent

    def _reserve(self) -> int:
        """How many actions are left when the next chunk is asked for."""
        if self._stop_and_wait or min(self._delays, default=0) * self._hz >= self._horizon:
            return 0  # every chunk is late anyway, and an early one would be mostly in the past
        needed = (self.delay_steps or 0) + _SPARE_STEPS
        return max(self._horizon - self.replan_after, min(needed, self._horizon * 3 // 4))
