"""Finding a replica that will take this robot."""

import queue
import random
import socket
import threading
from collections.abc import Callable, Sequence

from pi0_client.connection import Connection
from pi0_client.errors import PolicyError, ServerFull, ServerUnavailable

_HEAD_START = 0.05  # each attempt's, so that a frozen replica delays the search by no more


def resolve(address: str) -> list[str]:
    """Every address behind a name. What is not host:port is left to gRPC."""
    host, _, port = address.removeprefix("dns:///").rpartition(":")
    try:
        found = socket.getaddrinfo(host.strip("[]"), int(port), type=socket.SOCK_STREAM)
    except (OSError, ValueError, OverflowError):
        return [address]
    hosts = [str(entry[4][0]) for entry in found]
    return [f"[{ip}]:{port}" if ":" in ip else f"{ip}:{port}" for ip in hosts]


def candidates(addresses: Sequence[str], last: str | None) -> list[str]:
    """In random order, which spreads a fleet. `last` may be a proxy, so it is still tried."""
    found = list({resolved for address in addresses for resolved in resolve(address)})
    random.SystemRandom().shuffle(found)  # robots often seed the global generator alike
    return sorted(found, key=lambda address: address == last)


def first_to_accept(addresses: Sequence[str], attempt: Callable[[str], Connection]) -> Connection:
    outcomes: queue.SimpleQueue[Connection | PolicyError] = queue.SimpleQueue()
    won = threading.Lock()

    def run(address: str) -> None:
        try:
            connection = attempt(address)
        except Exception as error:
            outcomes.put(error if isinstance(error, PolicyError) else PolicyError(repr(error)))
        else:
            outcomes.put(connection) if won.acquire(blocking=False) else connection.close()

    untried, errors = list(addresses), list[PolicyError]()
    while len(errors) < len(addresses):
        if untried:
            threading.Thread(target=run, args=[untried.pop(0)], daemon=True).start()
        try:
            outcome = outcomes.get(timeout=_HEAD_START if untried else None)
        except queue.Empty:
            continue
        if isinstance(outcome, Connection):
            return outcome
        errors.append(outcome)
    kind = ServerFull if any(isinstance(e, ServerFull) for e in errors) else ServerUnavailable
    raise kind("; ".join(sorted(map(str, errors))[:4]))
