"""When to look for another replica, and whether to move. Pure logic: the time is passed in."""

import enum
import math
import random
from collections import deque
from dataclasses import dataclass

from pi0_client.control.options import Options
from pi0_client.wire.replies import Description

_SILENCE_SECONDS = 0.12  # three of the server's heartbeats
_SILENCE_MARGIN = 1.75  # over the silences that this link has when all is well
_SILENCE_WINDOW = 20  # requests
_FIRST_SILENCE_SECONDS = 3.0  # the link is not measured yet, and the robot is not moving
_PROXY_SECONDS = 1.0
_RETRY_SECONDS = (0.05, 1.0)  # from the first failed search to the longest wait
_BALANCE_SECONDS = (1.0, 10.0)
_INTERFACE = ("cameras", "state_dim", "action_dim", "horizon", "raw_units")
_NAMES = ("state_names", "action_names")  # these may be unknown on either side


@dataclass(frozen=True)
class Requirements:
    """What a replica must offer to take this robot over."""

    options: Options
    current: Description | None = None
    fingerprint: str | None = None  # the one that this episode must keep

    def unmet_by(self, offered: Description) -> str | None:
        if self.current is None:
            return None
        ours, theirs = vars(self.current), vars(offered)
        changed = [name for name in _INTERFACE if ours[name] != theirs[name]]
        changed += [n for n in _NAMES if ours[n] and theirs[n] and ours[n] != theirs[n]]
        if changed:
            return f"it has a different interface: {', '.join(changed)}"
        if self.fingerprint not in (None, offered.fingerprint):
            return "it has another checkpoint, which is allowed only after reset()"
        return self.options.rate_problem(offered)


@dataclass(frozen=True, eq=False)
class Search:
    requirements: Requirements
    episode: int
    here: str | None  # the present replica's address
    try_here: bool
    fewer_robots_than: int | None  # set if the search is only for balance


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
    is_broken: bool = False
    is_draining: bool = False
    has_failed: bool = False  # its last answer was an error of its own
    robots: int = 0


class Failover:
    def __init__(self, options: Options, chance: random.Random) -> None:
        self._options, self._chance = options, chance
        self.silence = Silence()
        self._replica: _Replica | None = None
        self._description: Description | None = None
        self._fingerprint: str | None = None
        self._episode, self._searched_episode = 0, -1
        self._search: Search | None = None
        self._next_search = self._next_balance = 0.0
        self._retry_wait, self._balance_wait = _RETRY_SECONDS[0], _BALANCE_SECONDS[0]

    @property
    def episode(self) -> int:
        return self._episode

    @property
    def may_send(self) -> bool:
        """A new episode is the moment to leave a draining replica for a new checkpoint."""
        replica, has_looked = self._replica, self._searched_episode == self._episode
        return bool(replica and (not replica.is_draining or self._fingerprint or has_looked))

    def start_episode(self, episode: int) -> None:
        self._episode, self._fingerprint = episode, None

    def on_chunk(self, episode: int, fingerprint: str, robots: int) -> None:
        if self._replica:
            self._replica.has_failed, self._replica.robots = False, robots
        self._next_search, self._retry_wait = 0.0, _RETRY_SECONDS[0]
        if episode == self._episode and not self._options.allow_checkpoint_change:
            self._fingerprint = fingerprint

    def on_failed_inference(self) -> None:
        if self._replica:
            self._replica.has_failed = True

    def on_draining(self) -> None:
        if self._replica:
            self._replica.is_draining = True

    def on_broken(self) -> None:
        if self._replica:
            self._replica.is_broken = True
        self.silence.cancel()

    def on_moved(self, address: str, description: Description, now: float) -> None:
        self.silence.end(now)  # if the link was only slow, the next request gets longer
        self._replica, self._description = _Replica(address), description

    def next_decision_at(self, now: float) -> float:
        """When `search_to_start` or `verdict` may change with no further event."""
        moments = (self.silence.too_long_at, self._next_search, self._next_balance)
        return min((moment for moment in moments if moment > now), default=math.inf)

    def search_to_start(self, now: float) -> Search | None:
        """An urgent search replaces one that is only for balance."""
        replica, fewer_robots_than = self._replica, None
        if replica is None or self._must_leave(now):
            is_due = now >= self._next_search or self._searched_episode < self._episode
            if not is_due or (self._search and self._search.fewer_robots_than is None):
                return None
            # Our own address may be a proxy's, with other replicas behind it. But if it is one
            # overloaded server's, a fleet that reconnected at each silence would finish it off.
            try_here = not 0 <= now - self.silence.too_long_at < _PROXY_SECONDS
        elif self._search or now < self._next_balance or replica.robots < 2:
            return None
        else:
            fewer_robots_than = replica.robots - 1
            try_here = self._balance_wait == _BALANCE_SECONDS[1]
        here = replica.address if replica else None
        self._search = Search(
            self._requirements(), self._episode, here, try_here, fewer_robots_than
        )
        return self._search

    def verdict(self, search: Search, offered: Description, now: float) -> Verdict:
        """On a replica that `search` has joined."""
        # The episode's first chunk may have come meanwhile, and pinned its checkpoint.
        if search is not self._search or self._requirements().unmet_by(offered):
            return Verdict.STAY
        if search.fewer_robots_than is None and not self._must_leave(now):
            return Verdict.STAY  # it has spoken again, so it was the link that was slow
        if self.silence.is_waiting and now < self.silence.too_long_at:
            return Verdict.WAIT  # the chunk that is on its way is still wanted
        return Verdict.MOVE

    def end_search(self, search: Search, now: float) -> bool:
        """Return whether the robot still needed it to succeed."""
        if search is not self._search:
            return False
        self._search, self._searched_episode = None, search.episode
        self._next_balance = now + self._chance.uniform(0.5, 1.5) * self._balance_wait
        self._balance_wait = min(2 * self._balance_wait, _BALANCE_SECONDS[1])
        if search.fewer_robots_than is not None:
            return False
        self._next_search = now + self._retry_wait
        self._retry_wait = min(2 * self._retry_wait, _RETRY_SECONDS[1])
        return self._must_leave(now)

    def _requirements(self) -> Requirements:
        return Requirements(self._options, self._description, self._fingerprint)

    def _must_leave(self, now: float) -> bool:
        replica = self._replica
        if replica is None or replica.is_broken or replica.is_draining or replica.has_failed:
            return True
        return now >= self.silence.too_long_at
