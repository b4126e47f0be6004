"""Carrying out a search: joining a replica that meets the robot's requirements."""

import uuid
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from pi0_client.control.sensors import CameraSet
from pi0_client.credentials import Credentials
from pi0_client.errors import PolicyError, ServerUnavailable
from pi0_client.link.connection import Connection, Events
from pi0_client.link.failover import Search
from pi0_client.link.replicas import Directory, first_to_accept
from pi0_proto import policy_pb2 as pb

_CONNECT_SECONDS = 2.0
_BALANCE_CANDIDATES = 2
_NEAR_SECONDS = 0.02  # a round trip that changes no deadline


class SearchEnded(NamedTuple):
    search: Search
    outcome: Connection | PolicyError


class Searcher:
    def __init__(self, addresses: Sequence[str], credentials: Credentials, events: Events) -> None:
        self._directory, self._credentials = Directory(addresses), credentials
        self._events = events
        self._robot_id = uuid.uuid4().hex

    def run(self, search: Search) -> None:
        """It blocks, so it gets a thread of its own. Its outcome is an event."""
        here = search.here
        outcome: Connection | PolicyError
        try:
            order = [
                a for a in self._directory.candidates(last=here) if a != here or search.try_here
            ]
            most = None if search.fewer_robots_than is None else _BALANCE_CANDIDATES
            outcome = first_to_accept(order[:most], partial(self._join, search))
        except Exception as error:
            outcome = error if isinstance(error, PolicyError) else PolicyError(repr(error))
        self._events.put(SearchEnded(search, outcome))

    def _join(self, search: Search, address: str) -> Connection:
        name = self._directory.name_of(address)
        connection = Connection(address, self._credentials, _CONNECT_SECONDS, name, self._events)
        try:
            offered, most_robots = connection.description, search.fewer_robots_than
            if unmet := search.requirements.unmet_by(offered):
                raise PolicyError(f"{address} cannot take over: {unmet}")
            if most_robots is not None and offered.robots >= most_robots:
                raise ServerUnavailable(f"{address} is no less busy")
            for _ in range(2):
                if connection.quickest_round_trip > _NEAR_SECONDS:
                    connection.count_robots(_CONNECT_SECONDS)  # the first call had to connect too
            options = search.requirements.options
            steps = options.steps_between_requests(offered)
            join = pb.Join(
                robot_id=self._robot_id,
                name=options.name,
                requests_per_second=0 if options.stop_and_wait else options.hz / steps,
                deadline_ms=1e3 * options.usual_deadline(offered, connection.quickest_round_trip),
                cameras=len(CameraSet(options.absent_cameras).expected(offered)),
            )
            response = connection.send(pb.InferRequest(join=join)).result(_CONNECT_SECONDS)
            if not response.HasField("joined"):
                raise PolicyError(f"{address} refused to be joined: {response.error.message}")
            if most_robots is not None:
                # On a slow link, several robots may be making this same move at once.
                fair_share = (most_robots + 1 + offered.robots) / 2
                if connection.count_robots(_CONNECT_SECONDS) > fair_share:
                    raise ServerUnavailable(f"{address} has taken enough robots meanwhile")
            connection.takes_status = response.joined.takes_status
        except BaseException:
            connection.close()
            raise
        return connection
