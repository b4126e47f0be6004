"""Which action comes next, when to ask for more, and whether a new chunk may take over."""

import math
import statistics
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pi0_client.control.continuity import Continuity, Floats
from pi0_client.control.options import Options
from pi0_client.wire.replies import Chunk, Description

_DELAY_WINDOW = 10  # chunks
_SPARE_STEPS = 2
_MOMENT_SECONDS = 0.15  # for this long, an observation still describes the world
_SHORTEST_LIFE_SECONDS, _SHORTEST_LIFE_STEPS = 0.25, 5  # that an action may be overdue


@dataclass(frozen=True, eq=False)
class Ticket:
    """One request. Row 0 of its chunk is for the tick on which it was issued."""

    executed: int  # actions handed out before that tick
    issued_at: float
    state: Floats
    leftover: Floats
    delay_steps: int
    deadline: float | None  # when its chunk is needed; None if the robot stops for each one


class Delay(NamedTuple):
    """In seconds."""

    total: float  # from the observation to the chunk
    ping: float = 0.0  # the link's quickest round trip, which no chunk can beat


class ActionBuffer:
    """Each tick: `splice` any chunk that came, `issue` if a request `is_due`, then `advance`."""

    def __init__(self, options: Options, description: Description) -> None:
        self._options, self._hz = options, options.hz
        self.adapt_to(description)
        self._chunk: Floats = np.empty((0, 0), np.float32)
        self._row = 0  # the next one to hand out
        self._row_time = 0.0  # the moment that it is meant for
        self._delays: deque[float] = deque(maxlen=_DELAY_WINDOW)
        self._last_two_delays: deque[float] = deque(maxlen=2)  # a robot's first one included
        self.executed = 0
        self.ticket: Ticket | None = None  # the only one whose chunk will be accepted
        self.in_motion = False  # a chunk has come since the last clear, so None would be starving

    def __len__(self) -> int:
        return len(self._chunk) - self._row

    def adapt_to(self, description: Description) -> None:
        """The horizon can change only between episodes, when there are no actions."""
        self._horizon = description.horizon
        self._steps_between_requests = self._options.steps_between_requests(description)
        self.continuity = Continuity(description, self._hz)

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
        self._chunk, self._row, self.ticket, self.in_motion = self._chunk[:0], 0, None, False

    def is_overdue(self, now: float) -> bool:
        """The loop is so slow that the next action was meant for long ago."""
        life = max(0.75 * self._horizon, _SHORTEST_LIFE_STEPS, _SHORTEST_LIFE_SECONDS * self._hz)
        return bool(len(self)) and self._steps_behind(now) > life

    def is_due(self, now: float) -> bool:
        """A slow loop asks by the clock, so that its actions stay as fresh as any other's."""
        return self.ticket is None and len(self) - self._steps_behind(now) <= self._reserve()

    def issue(self, now: float, state: Floats) -> Ticket:
        leftover = self._chunk[self._row :]
        delay_steps = min(self._usual_delay_steps(), len(leftover))
        # A robot at rest is not harmed by waiting, so it does not push ahead of those that move.
        can_wait = len(self) if self.in_motion else self._horizon - self._steps_between_requests
        deadline = None if self._options.stop_and_wait else now + can_wait / self._hz
        self.ticket = Ticket(self.executed, now, state, leftover, delay_steps, deadline)
        return self.ticket

    def splice(
        self, ticket: Ticket, chunk: Chunk, delay: Delay, now: float, state: Floats
    ) -> str | None:
        """Go on with `chunk` from the step that the robot has reached, or say why it may not."""
        self.ticket, row = None, self.executed - ticket.executed
        stops = self._options.stop_and_wait
        misfit = None if stops else self._misfit(ticket, chunk, delay, now, state)
        if self._last_two_delays:  # the first chunk may have waited for a warm-up
            self._delays.append(delay.total)
        self._last_two_delays.append(delay.total)
        if misfit:
            return misfit
        self._row_time = ticket.issued_at + row / self._hz if len(self) else now
        end = self._steps_between_requests if stops else None
        self._chunk, self._row = chunk.actions[:end].copy(), row  # `on_chunk` may change its own
        self.in_motion = not stops
        return None

    def peek(self) -> Floats | None:
        return self._chunk[self._row].copy() if len(self) else None

    def pending(self) -> Floats:
        return self._chunk[self._row :].copy()

    def advance(self) -> None:
        self._row += 1
        self._row_time += 1 / self._hz
        self.executed += 1

    def _misfit(
        self, ticket: Ticket, chunk: Chunk, delay: Delay, now: float, state: Floats
    ) -> str | None:
        row, age = self.executed - ticket.executed, now - ticket.issued_at
        continuity, running, actions = self.continuity, self._chunk, chunk.actions
        standstill, steered_rows = age - row / self._hz, len(ticket.leftover)
        if standstill > self._longest_standstill(chunk, delay):
            return f"it was {age:.2f} s old"
        if standstill > _MOMENT_SECONDS and not len(self):
            if steered_rows:
                has_moved = continuity.has_left(running[-1], state)
            else:
                has_moved = continuity.has_moved(ticket.state, state)
            if has_moved:
                return "the robot had moved while it waited"
        if not steered_rows:
            return None
        was_steered = row <= chunk.continued_steps and row < steered_rows
        if row >= len(actions) or continuity.jumps_at(
            row, actions, running, self._row, was_steered
        ):
            return "it would have made the robot jump"
        # A policy that is steered against its will springs back where the steering ends.
        lets_go = chunk.continued_steps and row < steered_rows < len(actions)
        if lets_go and continuity.lurches_at(steered_rows, actions, running):
            return "it would have made the robot lurch"
        return None

    def _longest_standstill(self, chunk: Chunk, delay: Delay) -> float:
        """A chunk that the robot stood waiting for is about a past world. A new one is better,
        unless that would take just as long."""
        timings = chunk.timings
        unavoidable = delay.ping + min(timings.total_ms, 3 * timings.model_ms) / 1e3
        every_time = min(self._last_two_delays) if len(self._last_two_delays) == 2 else 0
        return max(_MOMENT_SECONDS + 1 / self._hz + unavoidable, 2 * every_time)

    def _usual_delay_steps(self) -> int:
        """Stalls are left out: holding each chunk to an old plan makes the robot miss things."""
        if self._delays:
            stall = 2 * statistics.median_low(self._delays)
            return math.ceil(max(delay for delay in self._delays if delay <= stall) * self._hz)
        return max(len(self) // 2, math.ceil(sum(self._last_two_delays) * self._hz))

    def _steps_behind(self, now: float) -> int:
        if self._options.stop_and_wait:  # a simulator's world stands still between ticks
            return 0
        return max(int((now - self._row_time) * self._hz), 0)

    def _reserve(self) -> int:
        """How many actions are left when the next chunk is asked for."""
        if self._options.stop_and_wait or min(self._delays, default=0) * self._hz >= self._horizon:
            return 0  # every chunk is late anyway, and an early one would be mostly in the past
        needed = min((self.delay_steps or 0) + _SPARE_STEPS, self._horizon * 3 // 4)
        return max(self._horizon - self._steps_between_requests, needed)
