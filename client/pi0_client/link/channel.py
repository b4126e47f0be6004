"""From an address to a gRPC channel, and why none came of it."""

import os
import re
from collections.abc import Sequence

import grpc

from pi0_client.credentials import Credentials

_CHANNEL_OPTIONS = (
    # A socket of its own: no queueing behind another robot's frames, and no inherited back-off.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
)
_URL = re.compile(r"(https?|wss?|grpcs?|tcp)://(?P<address>[^/]*)", re.I)
_HUNG_UP = re.compile(
    "socket closed|connection reset|end of tcp stream|endpoint closed|wrong_version_number", re.I
)


def read_addresses(given: str | Sequence[str]) -> list[str]:
    """A list, or one text with commas or spaces between them."""
    texts = [given] if isinstance(given, str) else list(given)
    if not all(isinstance(text, str) for text in texts):
        raise ValueError(f"an address is one text, such as '127.0.0.1:50051', not {given!r}")
    if not (addresses := " ".join(texts).replace(",", " ").split()):
        raise ValueError("give the address of each replica, such as '127.0.0.1:50051'")
    for address in addresses:
        if url := _URL.match(address):
            raise ValueError(
                f"an address is HOST:PORT, not a URL: write {url['address']!r} for {address!r}"
            )
    return addresses


def read_address(given: str) -> str:
    address, *others = read_addresses(given)
    if others:
        raise ValueError(f"give one address, not {given!r}; only a Controller takes several")
    return address


def explain(error: grpc.RpcError, uses_tls: bool) -> str:
    """What gRPC said, and the likely cause if no connection came about."""
    if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
        return "no answer came in time; it may be frozen, behind a firewall, or on a very slow link"
    details = str(error.details())
    advice = _advice(details, uses_tls) if "failed to connect" in details else None
    return f"{details}. {advice}" if advice else details


def _advice(details: str, uses_tls: bool) -> str | None:
    if _HUNG_UP.search(details):
        if uses_tls:
            return "The server may not use TLS, or may want this client's certificate"
        return "If the server uses TLS, this client needs tls or ca in its credentials"
    if "http1.x server" in details:
        return "That may be the metrics or openpi port; the gRPC port is 50051 by default"
    if "connection refused" not in details.lower():
        return None
    if ":443:" in details:
        return "An address with no port means 443; pi0-serve's is 50051 by default"
    return "Is pi0-serve running there? It takes robots from other machines only with --host"


def open_channel(address: str, name: str | None, credentials: Credentials) -> grpc.Channel:
    """`name` is what `address` was looked up from, if it was."""
    options: list[tuple[str, object]] = [*_CHANNEL_OPTIONS]
    if name and _bypasses_proxy(name):
        options.append(("grpc.enable_http_proxy", 0))
    return credentials.channel(address, name or address, options)


def _bypasses_proxy(name: str) -> bool:
    """gRPC matches no_proxy against the address that it dials, not the name behind that."""
    if not (exempt := next(filter(None, map(os.environ.get, ("no_grpc_proxy", "no_proxy"))), "")):
        return False
    import urllib.request  # slow to import, and seldom needed

    bypasses = urllib.request.proxy_bypass_environment  # type: ignore[attr-defined]
    return bool(bypasses(name.removeprefix("dns:///"), {"no": exempt}))
