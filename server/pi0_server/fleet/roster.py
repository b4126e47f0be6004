"""The robots that this replica has, and those that it has lost."""

import uuid
from dataclasses import dataclass, field

from pi0_proto import policy_pb2 as pb
from pi0_server.fleet.holds import Holds

CUT_OFF_SECONDS = 3.0  # three of a Controller's statuses
_REMEMBERED_SECONDS, _MOST_LOST = 600.0, 1024
_ACTIVE_SECONDS = 3.0  # since the last request of a client that sends no status
_OWN_STATES = pb.ROBOT_STATE_MOVING, pb.ROBOT_STATE_STARVING, pb.ROBOT_STATE_HELD


@dataclass(eq=False)
class Presence:
    """One stream."""

    name: str
    peer: str
    heard_at: float
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    policy_name: str = ""
    fingerprint: str = ""
    sends_status: bool = False
    status: pb.Status | None = None
    round_trip_ms: float = 0.0
    orders: int = 0  # how many it has been given
    is_lost: bool = False
    is_replaced: bool = False  # by a newer stream of the same robot

    def is_cut_off(self, now: float) -> bool:
        return self.is_lost or (self.sends_status and now - self.heard_at > CUT_OFF_SECONDS)


class Roster:
    """Only the event loop changes it. `entries` may be called from any thread."""

    def __init__(self, holds: Holds | None = None) -> None:
        self.holds = holds or Holds()
        self._present: set[Presence] = set()
        self._lost: dict[str, Presence] = {}

    def add(self, presence: Presence) -> None:
        """Once it has joined or asked. Before that, nobody knows what kind of client it is."""
        self._present.add(presence)

    def hear_status(self, presence: Presence, status: pb.Status) -> None:
        if presence.status is None:  # it has reconnected, if any other stream has its id
            self._lost.pop(presence.id, None)
            for other in self._present:
                other.is_replaced |= other.id == presence.id and other.status is not None
        presence.is_replaced = False
        # A copy, since a part would keep its whole message in memory.
        presence.status = pb.Status(
            state=status.state if status.state in _OWN_STATES else pb.ROBOT_STATE_IDLE,
            starved_share=status.starved_share if 0 <= status.starved_share <= 1 else 0,
            obeyed_order=status.obeyed_order,
            leaving=status.leaving,
        )

    def remove(self, presence: Presence) -> None:
        """A Controller that goes without saying so stays listed, as cut off."""
        self._present.discard(presence)
        if presence.status is None or presence.status.leaving or presence.is_replaced:
            return
        presence.is_lost, self._lost[presence.id] = True, presence
        if len(self._lost) > _MOST_LOST:
            del self._lost[next(iter(self._lost))]

    def count_cut_off_streams(self, now: float) -> int:
        return sum(presence.is_cut_off(now) for presence in self._present.copy())

    def entries(self, now: float) -> list[pb.RobotEntry]:
        lost = [p for p in self._lost.copy().values() if now - p.heard_at < _REMEMBERED_SECONDS]
        # A Controller that has joined but sent no status is only looking for a replica.
        present = [p for p in self._present.copy() if p.status or not p.sends_status]
        return [self._entry(p, now) for p in lost + present if not p.is_replaced]

    def _entry(self, presence: Presence, now: float) -> pb.RobotEntry:
        status, silence = presence.status, max(now - presence.heard_at, 0)
        if presence.is_cut_off(now):
            state = pb.ROBOT_STATE_CUT_OFF
        elif status:
            state = status.state
        elif self.holds.reason_for(presence.name) is not None:
            state = pb.ROBOT_STATE_HELD
        else:
            state = pb.ROBOT_STATE_ASKING if silence < _ACTIVE_SECONDS else pb.ROBOT_STATE_IDLE
        return pb.RobotEntry(
            name=presence.name,
            id=presence.id,
            peer=presence.peer,
            state=state,
            last_heard_seconds=silence,
            round_trip_ms=presence.round_trip_ms,
            starved_share=status.starved_share if status else 0,
            can_confirm=presence.sends_status,
            confirmed=status is not None and status.obeyed_order == presence.orders,
            policy_name=presence.policy_name,
            fingerprint=presence.fingerprint,
        )
