"""Which policy a robot that names none may take: only one that its replicas agree on."""

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import combinations
from typing import TypeAlias

from pi0_client.credentials import Credentials
from pi0_client.errors import PolicyError, ServerUnavailable, UnknownPolicy
from pi0_client.link.connection import CONNECT_SECONDS, Connection
from pi0_client.link.replicas import all_failed, outcome_of
from pi0_client.wire.names import read_policy_name
from pi0_client.wire.replies import Description
from pi0_proto import policy_pb2 as pb

log = logging.getLogger("pi0_client")

Answers: TypeAlias = Mapping[str, Description | PolicyError]  # by address

_RETRY_SECONDS = 0.2
ADVICE = (
    "Give the robot a policy, and each server its policy's name (--policy-name); replicas with the "
    "same name may differ in their checkpoints"
)


def are_one_policy(one: Description, other: Description) -> bool:
    """Without names, a new checkpoint of a policy cannot be told from another policy."""
    if one.policy_name and other.policy_name:
        return one.policy_name == other.policy_name
    return one.fingerprint == other.fingerprint


def ask_all(addresses: Sequence[str], connect: Callable[[str], Connection]) -> Answers:
    """It waits for the slowest, or the quickest would decide."""

    def ask(address: str) -> Description | PolicyError:
        if isinstance(outcome := outcome_of(connect, address), PolicyError):
            return outcome
        outcome.close()
        return outcome.description

    with ThreadPoolExecutor(len(addresses), "pi0-ask") as threads:
        return dict(zip(addresses, threads.map(ask, addresses), strict=True))


def reconnect(connect: Callable[[pb.Choice], Connection], wanted: pb.Choice) -> Connection:
    """For a policy's name that the client only learnt from a server. A rollback may drop it."""
    try:
        return connect(wanted)
    except UnknownPolicy as refusal:
        if wanted.policy:
            with suppress(UnknownPolicy):
                connection = connect(pb.Choice(robot=wanted.robot, fingerprint=wanted.fingerprint))
                if not connection.description.policy_name:
                    return connection
                connection.close()
        raise refusal


def describe_replicas(
    addresses: Sequence[str], policy: str | None, credentials: Credentials, timeout: float
) -> tuple[str, Description]:
    """The first that answers, and its policy. If none is named, all must serve the same."""
    wanted, deadline = pb.Choice(policy=read_policy_name(policy)), time.monotonic() + timeout
    while True:
        answers = ask_all(
            addresses, lambda address: Connection(address, credentials, CONNECT_SECONDS, wanted)
        )
        offers = _offers(answers)
        try:
            if not (policy and offers):
                _agreed_policy(answers)
            return next(iter(offers.items()))
        except ServerUnavailable:  # they may still be starting
            if deadline - time.monotonic() < _RETRY_SECONDS:
                raise
            time.sleep(_RETRY_SECONDS)


class Agreement:
    """What one robot has seen of its replicas, and so which policy it may take."""

    def __init__(self) -> None:
        self._served: set[tuple[str, str]] = set()  # addresses, and their fingerprints at any time
        self._silent: set[str] = set()  # the addresses that it has warned of
        self._others: set[str] = set()  # likewise, the checkpoints

    @property
    def has_seen_another(self) -> bool:
        return bool(self._others)

    def note(self, address: str, offered: Description) -> None:
        self._served.add((address, offered.fingerprint))

    def is_another(self, address: str, offered: Description, ours: Description) -> bool:
        if are_one_policy(ours, offered):
            return False
        if offered.checkpoint not in self._others:
            self._others.add(offered.checkpoint)
            log.warning(
                "%s serves %s, which may be an update of this robot's policy, or another. %s",
                *(address, offered.checkpoint, ADVICE),
            )
        return True

    def first_policy(self, answers: Answers) -> Description:
        """For a robot that starts. A replica that is down must not keep it from working."""
        agreed, offers = _agreed_policy(answers), _offers(answers)
        # A host with an address of each family often listens on only one.
        families = {address.startswith("[") for address in offers}
        silent = sorted(at for at in answers.keys() - offers if at.startswith("[") in families)
        if not self._silent.issuperset(silent):  # a robot with no room comes here every second
            self._silent.update(silent)
            log.warning(
                "this robot names no policy, and takes %s without knowing what %s would serve",
                agreed.checkpoint,
                ", ".join(silent),
            )
        return agreed

    def next_policy(
        self, answers: Answers, ours: Description, last: str | None, was_shut_down: bool
    ) -> Description | None:
        """For a robot whose checkpoint is no longer to be had. None if there is no other.

        A rolling update shuts replicas down, replaces them, or takes them out of a DNS name. If
        the robot's `last` one has only failed, what is left may be another policy.
        """
        others = {
            address: answer
            for address, answer in answers.items()
            if isinstance(answer, PolicyError) or not are_one_policy(ours, answer)
        }
        if not (offers := _offers(others)):
            return None
        agreed = _agreed_policy(others)
        was_replaced = any((address, ours.fingerprint) in self._served for address in offers)
        # An update of a named policy would have its name, so there a shutdown shows nothing.
        if was_replaced or last not in answers or (was_shut_down and not ours.policy_name):
            return agreed
        fate = "was not replaced" if was_shut_down else "was not shut down"
        raise UnknownPolicy(
            f"{last} served {ours.checkpoint} and {fate}, so {agreed.checkpoint} may be another "
            f"policy, and not an update. {ADVICE}"
        )


def _offers(answers: Answers) -> dict[str, Description]:
    return {at: answer for at, answer in answers.items() if isinstance(answer, Description)}


def _agreed_policy(answers: Answers) -> Description:
    errors = [answer for answer in answers.values() if isinstance(answer, PolicyError)]
    offers = _offers(answers)
    if refusals := [error for error in errors if isinstance(error, UnknownPolicy)]:
        raise all_failed(refusals)
    if not offers:
        raise all_failed(errors)
    if not all(are_one_policy(*pair) for pair in combinations(offers.values(), 2)):
        examples = {offer.checkpoint: address for address, offer in sorted(offers.items())}
        served = ", ".join(f"{address} has {name}" for name, address in examples.items())
        raise UnknownPolicy(
            f"this robot names no policy, and its replicas serve different ones: {served}. {ADVICE}"
        )
    return next(iter(offers.values()))
