"""When to look for another replica, and whether to move. Pure logic: the time is passed in."""

import enum
import math
import random
from collections import deque
from dataclasses import dataclass, replace

from pi0_client.control.options import Options
from pi0_client.wire.replies import Description

_SILENCE_SECONDS = 0.12  # three of the server's heartbeats
_SILENCE_MARGIN = 1.75  # over the silences that this link has when all is well
_SILENCE_WINDOW = 20  # requests
_FIRST_SILENCE_SECONDS = 3.0  # the link is not measured yet, and the robot is not moving
_PROXY_SECONDS = 1.0
_RETRY_SECONDS = (0.05, 1.0)  # from the first failed search to the longest wait
_BALANCE_SECONDS = (1.0, 10.0)
_UPDATABLE = ("cameras", "horizon")  # between episodes, and if a name says that it is an update


@dataclass(frozen=True)
class Requirements:
    """What a replica must offer to take this robot over."""

    options: Options
    current: Description | None = None
    fingerprint: str | None = None  # the one that it must keep
    is_mid_episode: bool = False

    @property
    def policy(self) -> str:
        """A robot that names none keeps the one that it was given, if that has a name."""
        return self.options.policy or (self.current.policy_name if self.current else "")

    def unmet_by(self, offered: Description) -> str | None:
        if self.current is None:
            return None
        # The rate is judged below, against the robot's own.
        changed = [name for name in self.current.conflicts_with(offered) if name != "control_hz"]
        if self.is_mid_episode or not (self.policy and offered.policy_name):
            changed += [n for n in _UPDATABLE if vars(self.current)[n] != vars(offered)[n]]
        if changed:
            return f"it has a different interface: {', '.join(changed)}"
        if self.fingerprint not in (None, offered.fingerprint):
            return "it has another checkpoint, which is allowed only after reset()"
        return self.options.problem_with(offered)


class Purpose(enum.Enum):
    LEAVE = enum.auto()  # the robot has no replica, or one that fails or drains
    UPDATE = enum.auto()  # its replica has a newer checkpoint for it
    BALANCE = enum.auto()


@dataclass(frozen=True, eq=False)
class Search:
    purpose: Purpose
    requirements: Requirements
    episode: int
    here: str | None  # the present replica's address
    try_here: bool
    drained: bool  # that replica has said that it is shutting down
    fewer_robots_than: int | None  # for balance


class Verdict(enum.Enum):
    MOVE = enum.auto()
    WAIT = enum.auto()
    STAY = enum.auto()


class Silence:
    """Tells a frozen replica from a slow link, by how long this link is usually silent."""

    def __init__(self) -> None:
        self._usual: deque[float] = deque(maxlen=_SILENCE_WINDOW)  # each request's longest
        self._since: float | None = None  # None while no request is waiting
        self._longest = 0.0

    @property
    def too_long_at(self) -> float:
        if self._since is None:
            return math.inf
        if not self._usual:
            return self._since + _FIRST_SILENCE_SECONDS
        *others, longest = sorted(self._usual)
        usual = others[-1] if len(others) > 1 else longest  # one stall must not slow a failover
        return self._since + max(_SILENCE_SECONDS, _SILENCE_MARGIN * usual)

    @property
    def is_waiting(self) -> bool:
        return self._since is not None

    def start(self, now: float) -> None:
        if self._since is None:
            self._since, self._longest = now, 0.0

    def hear(self, now: float) -> None:
        if self._since is not None:
            self._since, self._longest = now, max(self._longest, now - self._since)

    def end(self, now: float) -> None:
        if self._since is not None:
            self._usual.append(max(self._longest, now - self._since))
        self._since = None

    def cancel(self) -> None:
        self._since = None


@dataclass
class _Replica:
    address: str
    description: Description
    is_broken: bool = False
    is_draining: bool = False
    has_failed: bool = False  # its last answer was an error of its own
    is_outdated: bool = False  # it would now give this robot another checkpoint
    update_tried_in: int = -1  # an episode
    robots: int = 0

    @property
    def is_unfit(self) -> bool:
        return self.is_broken or self.is_draining or self.has_failed


class Failover:
    def __init__(self, options: Options, chance: random.Random) -> None:
        self._options, self._chance = options, chance
        self.silence = Silence()
        self._replica: _Replica | None = None
        self._fingerprint: str | None = None  # of this episode's chunks
        self._episode, self._searched_episode = 0, -1
        self._search: Search | None = None
        self._next_search = self._next_balance = 0.0
        self._retry_wait, self._balance_wait = _RETRY_SECONDS[0], _BALANCE_SECONDS[0]

    @property
    def may_send(self) -> bool:
        """A new episode is the moment to take a new checkpoint, so its first request waits."""
        if self._replica is None:
            return False
        if self._fingerprint:
            return True
        has_looked = self._searched_episode == self._episode
        return not self._wants_update() and (has_looked or not self._replica.is_draining)

    def start_episode(self, episode: int) -> None:
        self._episode, self._fingerprint = episode, None

    def on_chunk(self, episode: int, fingerprint: str, robots: int) -> None:
        if self._replica:
            self._replica.has_failed, self._replica.robots = False, robots
        self._next_search, self._retry_wait = 0.0, _RETRY_SECONDS[0]
        if episode == self._episode:
            self._fingerprint = fingerprint

    def on_failed_inference(self) -> None:
        if self._replica:
            self._replica.has_failed = True

    def on_draining(self) -> None:
        if self._replica:
            self._replica.is_draining = True

    def on_outdated(self) -> None:
        if self._replica:
            self._replica.is_outdated = True

    def on_broken(self) -> None:
        if self._replica:
            self._replica.is_broken = True
        self.silence.cancel()

    def on_moved(self, address: str, description: Description, now: float) -> None:
        self.silence.end(now)  # if the link was only slow, the next request gets longer
        self._replica = _Replica(address, description)

    def next_decision_at(self, now: float) -> float:
        """When `search_to_start` or `verdict` may change with no further event."""
        moments = (self.silence.too_long_at, self._next_search, self._next_balance)
        return min((moment for moment in moments if moment > now), default=math.inf)

    def search_to_start(self, now: float) -> Search | None:
        """A more urgent search replaces the one that is under way."""
        replica, under_way = self._replica, self._search.purpose if self._search else None
        needs, try_here, fewer_robots_than = self._requirements(), True, None
        if replica is None or self._must_leave(now):
            is_due = now >= self._next_search or self._searched_episode < self._episode
            if not is_due or under_way is Purpose.LEAVE:
                return None
            # Our own address may be a proxy's, with other replicas behind it. But if it is one
            # overloaded server's, a fleet that reconnected at each silence would finish it off.
            purpose = Purpose.LEAVE
            try_here = not 0 <= now - self.silence.too_long_at < _PROXY_SECONDS
        elif self._wants_update():
            # A chunk that is on its way may yet tie this episode to the old checkpoint.
            if self.silence.is_waiting or under_way not in (None, Purpose.BALANCE):
                return None
            purpose = Purpose.UPDATE
        elif under_way or now < self._next_balance or replica.robots < 2:
            return None
        else:
            purpose, fewer_robots_than = Purpose.BALANCE, replica.robots - 1
            try_here = self._balance_wait == _BALANCE_SECONDS[1]
            needs = replace(needs, fingerprint=replica.description.fingerprint)
        here, drained = (replica.address, replica.is_draining) if replica else (None, False)
        self._search = Search(
            purpose, needs, self._episode, here, try_here, drained, fewer_robots_than
        )
        return self._search

    def verdict(self, search: Search, offered: Description, now: float) -> Verdict:
        """On a replica that `search` has joined."""
        # The episode's first chunk may have come meanwhile, and pinned its checkpoint.
        if search is not self._search or self._requirements().unmet_by(offered):
            return Verdict.STAY
        if search.purpose is Purpose.LEAVE and not self._must_leave(now):
            return Verdict.STAY  # it has spoken again, so it was the link that was slow
        if self.silence.is_waiting and now < self.silence.too_long_at:
            return Verdict.WAIT  # the chunk that is on its way is still wanted
        return Verdict.MOVE

    def end_search(self, search: Search, now: float) -> bool:
        """Return whether the robot still needed another replica."""
        if search is not self._search:
            return False
        self._search, self._searched_episode = None, search.episode
        self._next_balance = now + self._chance.uniform(0.5, 1.5) * self._balance_wait
        self._balance_wait = min(2 * self._balance_wait, _BALANCE_SECONDS[1])
        if search.purpose is Purpose.UPDATE and self._replica:
            self._replica.update_tried_in = search.episode
        if search.purpose is not Purpose.LEAVE:
            return False
        self._next_search = now + self._retry_wait
        self._retry_wait = min(2 * self._retry_wait, _RETRY_SECONDS[1])
        return self._must_leave(now)

    def _requirements(self) -> Requirements:
        current = self._replica.description if self._replica else None
        kept = None if self._options.allow_checkpoint_change else self._fingerprint
        return Requirements(self._options, current, kept, self._fingerprint is not None)

    def _wants_update(self) -> bool:
        """It tries once in an episode. If that fails, it goes on with its old checkpoint."""
        if (replica := self._replica) is None or not replica.is_outdated:
            return False
        if replica.is_unfit or replica.update_tried_in == self._episode:
            return False
        return self._fingerprint is None or self._options.allow_checkpoint_change

    def _must_leave(self, now: float) -> bool:
        replica = self._replica
        if replica is None or replica.is_unfit:
            return True
        return now >= self.silence.too_long_at
