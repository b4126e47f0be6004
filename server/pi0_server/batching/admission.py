"""Which robots have a reservation, and what it entitles them to. Pure logic, in seconds."""

import math
from bisect import bisect_left
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace

from pi0_server.batching import capacity
from pi0_server.batching.capacity import HEADROOM, Needs

BURST = 3  # requests that a robot may send at once, as after a reset or a dropped chunk
UNUSED_SECONDS = 10.0
SLACK_SHARE = 0.8  # other work may delay a robot's chunk up to this share of its deadline
_REFILL = 1.05  # faster than the rate, or a robot that kept to it would never regain its burst
_STREAMS_PER_ID = 4  # a live one, and dead ones that have not timed out yet


@dataclass
class _Reservation:
    needs: Needs
    can_be_on_time: bool  # if not, nothing is held back for it, and it runs in the slack
    claimed_at: float = -math.inf  # when its latest request arrived
    asked_at: float = -math.inf  # likewise, of the latest that has reached the queue
    expires_at: float = math.inf
    next_turn: float = -math.inf  # when its next request would come, if all had kept to its rate

    def next_needed_by(self, now: float, share: float) -> float:
        return max(now, self.asked_at + 1 / self.needs.rate) + share * self.needs.deadline


class Admission:
    """One rule covers the device, whichever engine each robot uses."""

    def __init__(self) -> None:
        self._declared: dict[Hashable, _Reservation] = {}
        self._held: dict[Hashable, _Reservation] = {}  # less those that expired or were taken over
        self._next_expiry = math.inf
        self._serving_times: capacity.ServingTimes | None = None  # for `_held`, once needed
        self.shortest_deadline = math.inf  # of the robots that time is held back for

    @property
    def holds_time_back(self) -> bool:
        return self.shortest_deadline < math.inf

    def admit(self, robot: Hashable, needs: Needs, now: float) -> bool:
        """A lone robot is always admitted: there is nobody for it to make late."""
        self.expire(now)
        twins = [r for r, old in self._declared.items() if old.needs.robot_id == needs.robot_id]
        takes_over = needs.robot_id and len(twins) < _STREAMS_PER_ID
        replaced = next((r for r in reversed(twins) if takes_over and r in self._held), None)
        reservation = _Reservation(needs, needs.can_be_on_time)
        if replaced is not None:  # joining again does not refill the burst
            reservation.next_turn = self._held[replaced].next_turn
        return self._hold(robot, reservation, now, replaced)

    def claim(self, robot: Hashable, now: float) -> bool:
        """For each request. False if the robot has lost its reservation, and no longer fits."""
        self.expire(now)
        if (reservation := self._declared.get(robot)) is None:
            return True
        if robot not in self._held and not self._hold(robot, reservation, now):
            return False
        reservation.claimed_at = now
        self._prolong(reservation, now)
        return True

    def observe(self, robot: Hashable, cameras: int, tokens: int) -> None:
        """For each request that reaches the queue. Until then, time is still held back for it.

        A robot that sends more cameras than it declared must fit anew, at its next claim.
        """
        if (reservation := self._declared.get(robot)) is None:
            return
        reservation.asked_at = reservation.claimed_at
        needs = reservation.needs
        if cameras > needs.cameras:
            self._release(robot)
        if (cameras, tokens) != (needs.cameras, needs.tokens):
            reservation.needs = replace(needs, cameras=cameras, tokens=tokens)
            self._serving_times = None

    def leave(self, robot: Hashable) -> None:
        self._declared.pop(robot, None)
        self._release(robot)

    def expire(self, now: float) -> None:
        if now >= self._next_expiry:
            for robot in [r for r, held in self._held.items() if held.expires_at <= now]:
                self._release(robot)
            self._next_expiry = min((r.expires_at for r in self._held.values()), default=math.inf)

    def has_declared(self, robot: Hashable) -> bool:
        return robot in self._declared

    def reserved_from(self, robot: Hashable) -> float:
        """From when the robot's next request is within its allowance."""
        reservation = self._declared.get(robot)
        if not (reservation and reservation.can_be_on_time):
            return math.inf
        return reservation.next_turn - (BURST - 1) / reservation.needs.rate

    def promised_by(self, robot: Hashable, arrived: float) -> float:
        """What admission counted on. A request of a burst is promised no sooner than its turn."""
        reservation = self._declared[robot]
        return max(arrived, reservation.next_turn) + HEADROOM * reservation.needs.deadline

    def spend(self, robot: Hashable, arrived: float) -> None:
        reservation = self._declared[robot]
        period = 1 / (_REFILL * reservation.needs.rate)
        reservation.next_turn = max(arrived, reservation.next_turn) + period

    def slack_ends(
        self, now: float, but_for: Hashable = None, waiting: Mapping[Hashable, float] = {},
        share: float = SLACK_SHARE,
    ) -> float:  # fmt: skip
        """When the device must be free again, for the requests that robots are yet to send.

        `waiting` has the moments by which those that have come already must be answered.
        The others may be delayed up to `share` of their deadline.
        """
        if not self.holds_time_back:
            return math.inf
        if self._serving_times is None:
            self._serving_times = capacity.serving_times(r.needs for r in self._held.values())
        requests = (
            (waiting.get(robot, held.next_needed_by(now, share)), held.needs.engine)
            for robot, held in self._held.items()
            if robot != but_for
        )
        return capacity.latest_start(requests, self._serving_times)

    def occupancy(self, usual: Needs, most: int, now: float) -> tuple[int, int]:
        """The places taken, and how many more like the busiest (or `usual`) fit. Any thread."""
        rivals = self._rivals(usual.can_be_on_time).values()
        robots = [held.needs for held in rivals if held.expires_at > now]
        another = max(robots, key=lambda needs: needs.load, default=usual)

        def is_too_many(more: int) -> bool:
            return not capacity.fits(robots + [another] * more)

        limit = next((2**i for i in range(most.bit_length()) if is_too_many(2**i)), most + 1)
        return len(robots), max(bisect_left(range(1, limit), True, key=is_too_many), not robots)

    def _hold(
        self, robot: Hashable, reservation: _Reservation, now: float, replaced: Hashable = None
    ) -> bool:
        others = self._rivals(reservation.can_be_on_time)
        others.pop(replaced, None)
        if others and not capacity.fits([*(r.needs for r in others.values()), reservation.needs]):
            return False
        self._declared[robot], self._held = reservation, others | {robot: reservation}
        self._prolong(reservation, now)
        self._recount()
        return True

    def _rivals(self, can_be_on_time: bool) -> dict[Hashable, _Reservation]:
        """A robot that would be late even alone gives way to one that need not be."""
        held = self._held.copy().items()
        return {robot: r for robot, r in held if r.can_be_on_time or not can_be_on_time}

    def _prolong(self, reservation: _Reservation, now: float) -> None:
        needs = reservation.needs
        usual_gap = max(min(1 / needs.rate, 30), needs.seconds_alone)
        reservation.expires_at = now + UNUSED_SECONDS + 2 * usual_gap
        self._next_expiry = min(self._next_expiry, reservation.expires_at)

    def _release(self, robot: Hashable) -> None:
        if self._held.pop(robot, None):
            self._recount()

    def _recount(self) -> None:
        deadlines = (r.needs.deadline for r in self._held.values() if r.can_be_on_time)
        self.shortest_deadline, self._serving_times = min(deadlines, default=math.inf), None
