"""Which policy a robot that names none may take: only one that its replicas agree on."""

import logging
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import combinations
from typing import TypeAlias

from pi0_client.errors import PolicyError, UnknownPolicy
from pi0_client.link.connection import Connection
from pi0_client.link.replicas import all_failed, outcome_of
from pi0_client.wire.replies import Description

log = logging.getLogger("pi0_client")

Answers: TypeAlias = Mapping[str, Description | PolicyError]  # by address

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


def first_policy(answers: Answers, warned_of: set[str]) -> Description:
    """For a robot that starts. A replica that is down must not keep it from working."""
    agreed = agreed_policy(answers)
    failed = {address for address, answer in answers.items() if isinstance(answer, PolicyError)}
    # A host with an address of each family often listens on only one.
    families = {address.startswith("[") for address in answers.keys() - failed}
    silent = sorted(address for address in failed if address.startswith("[") in families)
    if not warned_of.issuperset(silent):  # a robot that finds no room comes here every second
        warned_of.update(silent)
        log.warning(
            "this robot names no policy, and takes %s without knowing what %s would serve",
            agreed.checkpoint,
            ", ".join(silent),
        )
    return agreed


def has_another(answers: Answers, ours: Description) -> bool:
    return any(isinstance(a, Description) and not are_one_policy(ours, a) for a in answers.values())


def next_policy(answers: Answers, ours: Description, lost: str | None) -> Description:
    """For a robot whose checkpoint has no name, and is no longer to be had.

    `lost` is its last replica, unless that said that it was shutting down. A rolling update shuts
    replicas down or replaces them. If one has only failed, what is left may be another policy.
    """
    others = {
        address: answer
        for address, answer in answers.items()
        if isinstance(answer, PolicyError) or not are_one_policy(ours, answer)
    }
    agreed = agreed_policy(others)
    if lost and lost in answers and not isinstance(others.get(lost), Description):
        raise UnknownPolicy(
            f"{lost} served {ours.checkpoint} and was not shut down, so {agreed.checkpoint} may be "
            f"another policy, and not an update. {ADVICE}"
        )
    return agreed


def agreed_policy(answers: Answers) -> Description:
    errors = [answer for answer in answers.values() if isinstance(answer, PolicyError)]
    offers = {address: a for address, a in answers.items() if isinstance(a, Description)}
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
