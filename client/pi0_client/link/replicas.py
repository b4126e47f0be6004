"""Finding a replica that will take this robot."""

import queue
import random
import re
import socket
import threading
import time
from collections.abc import Callable, Collection, Sequence

from pi0_client.errors import (
    PolicyError,
    ServerFull,
    ServerUnavailable,
    Unauthorized,
    UnknownPolicy,
)
from pi0_client.link.connection import CONNECT_SECONDS, Connection

_HEAD_START = 0.05  # each attempt's, so that a frozen replica delays the search by no more
_SECOND_TRY = 0.2


class Directory:
    """The addresses behind the names that a robot was given."""

    def __init__(self, names: Sequence[str]) -> None:
        self._known = {name: [name] for name in names}  # gRPC can always try a name itself
        self._names = [name for name in names if not re.fullmatch(r"[\d.]+:\d+", name)]

    def candidates(self, last: str | None, needs_all: bool = False) -> list[str]:
        """In random order, which spreads a fleet. `last` may be a proxy, so it is still tried."""
        lookups = [
            threading.Thread(target=self._resolve, args=[n], daemon=True) for n in self._names
        ]
        for lookup in lookups:
            lookup.start()
        # Slow or broken DNS must not hold up a failover.
        deadline = time.monotonic() + (CONNECT_SECONDS if needs_all else _HEAD_START)
        for lookup in lookups:
            lookup.join(max(deadline - time.monotonic(), 0))
        found = list({address for addresses in self._known.values() for address in addresses})
        random.SystemRandom().shuffle(found)  # robots often seed the global generator alike
        return sorted(found, key=lambda address: address == last)

    def name_of(self, address: str) -> str:
        return next((name for name, known in self._known.items() if address in known), address)

    def _resolve(self, name: str) -> None:
        self._known[name] = resolve(name) or self._known[name]


def resolve(name: str) -> list[str]:
    """Empty if the look-up fails."""
    host, _, port = name.removeprefix("dns:///").rpartition(":")
    try:
        entries = socket.getaddrinfo(host.strip("[]"), int(port), type=socket.SOCK_STREAM)
    except (OSError, ValueError, OverflowError):
        return []
    return [
        ("[{}]:{}" if family == socket.AF_INET6 else "{}:{}").format(*at)
        for family, _, _, _, at in entries
    ]


def outcome_of(attempt: Callable[[str], Connection], address: str) -> Connection | PolicyError:
    try:
        return attempt(address)
    except PolicyError as error:
        return error
    except Exception as error:
        return ServerUnavailable(f"{address}: {error!r}")


def first_to_accept(addresses: Sequence[str], attempt: Callable[[str], Connection]) -> Connection:
    outcomes: queue.SimpleQueue[tuple[str, Connection | PolicyError]] = queue.SimpleQueue()
    decided = threading.Lock()

    def run(address: str) -> None:
        outcome = outcome_of(attempt, address)
        if isinstance(outcome, Connection) and not decided.acquire(False):
            return outcome.close()
        outcomes.put((address, outcome))

    untried, errors = list(addresses), dict[str, PolicyError]()
    while len(errors) < len(addresses):
        if untried:
            threading.Thread(target=run, args=[untried.pop(0)], daemon=True).start()
        try:
            address, outcome = outcomes.get(timeout=_HEAD_START if untried else _SECOND_TRY)
        except queue.Empty:
            untried = untried or list(errors)  # while a frozen one is awaited, these may recover
            continue
        if isinstance(outcome, Connection):
            return outcome
        errors[address] = outcome
    if not decided.acquire(False):  # a second try has just succeeded
        while not isinstance(outcome, Connection):
            _, outcome = outcomes.get()
        return outcome
    raise all_failed(errors.values())


def all_failed(errors: Collection[PolicyError]) -> PolicyError:
    """One error for those of several replicas, of the kind that says the most."""
    found, telling = {type(error) for error in errors}, (ServerFull, Unauthorized, UnknownPolicy)
    kind = next((kind for kind in telling if kind in found), ServerUnavailable)
    return kind("; ".join(sorted(set(map(str, errors)))[:4]))
