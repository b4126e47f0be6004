"""Carrying out a search: joining a replica that meets the robot's requirements."""

import uuid
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from pi0_client.control.sensors import CameraSet
from pi0_client.credentials import Credentials
from pi0_client.errors import PolicyError, ServerUnavailable, UnknownPolicy
from pi0_client.link import agreement
from pi0_client.link.connection import CONNECT_SECONDS, Connection, Events
from pi0_client.link.failover import Purpose, Search
from pi0_client.link.replicas import Directory, first_to_accept
from pi0_client.wire.replies import Description
from pi0_proto import policy_pb2 as pb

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
        self._agreement = agreement.Agreement()

    def run(self, search: Search) -> None:
        """It blocks, so it gets a thread of its own. Its outcome is an event."""
        outcome: Connection | PolicyError
        try:
            outcome = self._find(search)
        except Exception as error:
            outcome = error if isinstance(error, PolicyError) else PolicyError(repr(error))
        self._events.put(SearchEnded(search, outcome))

    def _find(self, search: Search) -> Connection:
        here, needs = search.here, search.requirements
        if here and search.purpose is Purpose.UPDATE:  # the others may not have the update yet
            return self._join(search, None, here)
        known = self._directory.candidates(last=here, needs_all=not (here or needs.policy))
        order = [address for address in known if address != here or search.try_here]
        if search.purpose is Purpose.BALANCE:
            order = order[:_BALANCE_CANDIDATES]

        def join(policy: Description | None) -> Connection:
            """One that serves the same policy as this, or with None, any that answers."""
            return first_to_accept(order, partial(self._join, search, policy))

        ask_all = partial(agreement.ask_all, known, partial(self._connect, search))
        if needs.options.policy or len(known) == 1:
            return join(None)
        if (ours := needs.current) is None:
            return join(self._agreement.first_policy(ask_all()))
        if needs.options.allow_checkpoint_change and not ours.policy_name:
            return join(None)
        try:
            return join(ours)
        except PolicyError:
            if needs.fingerprint or not self._agreement.has_seen_another:
                raise
            if not (update := self._agreement.next_policy(ask_all(), ours, here, search.drained)):
                raise
        return join(update)

    def _connect(self, search: Search, address: str) -> Connection:
        needs, name = search.requirements, self._directory.name_of(address)
        wanted = pb.Choice(
            policy=needs.policy, robot=needs.options.name, fingerprint=needs.fingerprint or ""
        )
        connect = partial(
            Connection, address, self._credentials, CONNECT_SECONDS, name=name, events=self._events
        )
        connection = (
            connect(wanted) if needs.options.policy else agreement.reconnect(connect, wanted)
        )
        self._agreement.note(address, connection.description)
        return connection

    def _join(self, search: Search, policy: Description | None, address: str) -> Connection:
        connection = self._connect(search, address)
        try:
            offered, most_robots = connection.description, search.fewer_robots_than
            is_other = policy is not None and self._agreement.is_another(address, offered, policy)
            if unmet := search.requirements.unmet_by(offered):
                raise PolicyError(f"{address} cannot take over: {unmet}")
            if is_other:
                raise UnknownPolicy(f"{address} may serve another policy: {offered.checkpoint}")
            if most_robots is not None and offered.robots >= most_robots:
                raise ServerUnavailable(f"{address} is no less busy")
            self._reserve_place(connection, search)
            if most_robots is not None:
                # On a slow link, several robots may be making this same move at once.
                fair_share = (most_robots + 1 + offered.robots) / 2
                if connection.count_robots(CONNECT_SECONDS) > fair_share:
                    raise ServerUnavailable(f"{address} has taken enough robots meanwhile")
        except BaseException:
            connection.close()
            raise
        return connection

    def _reserve_place(self, connection: Connection, search: Search) -> None:
        for _ in range(2):
            if connection.quickest_round_trip > _NEAR_SECONDS:
                connection.count_robots(CONNECT_SECONDS)  # the first call had to connect too
        offered, needs = connection.description, search.requirements
        options = needs.options
        steps = options.steps_between_requests(offered)
        join = pb.Join(
            robot_id=self._robot_id,
            name=options.name,
            requests_per_second=0 if options.stop_and_wait else options.hz / steps,
            deadline_ms=1e3 * options.usual_deadline(offered, connection.quickest_round_trip),
            cameras=len(CameraSet(options.absent_cameras).expected(offered)),
            between_episodes=search.purpose is Purpose.UPDATE and not needs.is_mid_episode,
        )
        response = connection.send(pb.InferRequest(join=join)).result(CONNECT_SECONDS)
        if not response.HasField("joined"):
            raise PolicyError(
                f"{connection.address} refused to be joined: {response.error.message}"
            )
        connection.takes_status = response.joined.takes_status
        connection.takes_episodes = response.joined.takes_episodes
