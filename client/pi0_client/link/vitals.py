"""What a robot tells its replica each second, and the hold that it keeps. Pure logic."""

import math
from collections import deque
from typing import NamedTuple

from pi0_client.control.loop import Hold
from pi0_proto import policy_pb2 as pb

_STATUS_SECONDS = 1.0
_WINDOW = 60  # samples, which are also taken while no replica can be reached


class TickCounts(NamedTuple):
    """Since the robot started."""

    actions: int = 0
    starved: int = 0


class Vitals:
    def __init__(self) -> None:
        self.hold = Hold()
        self.next_status_at = -math.inf
        self._samples = deque([TickCounts()], maxlen=_WINDOW + 1)
        self._obeyed_order = 0  # each stream numbers its own

    def obey(self, order: pb.Order) -> None:
        """Only an order to resume ends a hold: a replica that has restarted knows of none."""
        self._obeyed_order = order.number
        if order.hold:
            self.hold = Hold(self.hold.number + 1, order.reason)
        else:
            self.hold = Hold(self.hold.number, None)

    def on_moved(self, latest: pb.Order | None) -> None:
        """A resume that the new replica sent before the move may be older than our hold."""
        self._obeyed_order = latest.number if latest else 0
        if latest and latest.hold:
            self.obey(latest)

    def sample(self, now: float, counts: TickCounts) -> None:
        self._samples.append(counts)
        self.next_status_at = now + _STATUS_SECONDS

    def status(self, counts: TickCounts) -> pb.Status:
        oldest, recent = self._samples[0], self._samples[max(len(self._samples) - 2, 0)]
        if self.hold.reason is not None:
            state = pb.ROBOT_STATE_HELD
        elif counts.starved > recent.starved:
            state = pb.ROBOT_STATE_STARVING
        else:
            moved = counts.actions > recent.actions
            state = pb.ROBOT_STATE_MOVING if moved else pb.ROBOT_STATE_IDLE
        starved = counts.starved - oldest.starved
        share = starved / max(starved + counts.actions - oldest.actions, 1)
        return pb.Status(state=state, starved_share=share, obeyed_order=self._obeyed_order)
