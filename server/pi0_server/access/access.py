"""Who may connect."""

import ipaddress
import logging
import socket
from dataclasses import dataclass

from pi0_model.errors import SetupError
from pi0_server.access.tls import Tls
from pi0_server.access.tokens import Tokens
from pi0_server.settings import Settings

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Access:
    tokens: Tokens | None = None
    tls: Tls | None = None

    def holder(self, header: str | None) -> str | None:
        """Who an Authorization header is from, or None to refuse it."""
        return self.tokens.holder(header) if self.tokens else "anonymous"


def read_access(settings: Settings) -> Access:
    tls = None
    if settings.tls_cert and settings.tls_key:
        tls = Tls(settings.tls_cert, settings.tls_key, settings.tls_client_ca)
    elif settings.tls_cert or settings.tls_key or settings.tls_client_ca:
        raise SetupError("TLS needs both --tls-cert and --tls-key")
    tokens = Tokens(settings.token_file) if settings.token_file else None
    if not _is_loopback(settings.host):
        if not (tokens or settings.tls_client_ca or settings.allow_anonymous):
            raise SetupError(
                f"on {settings.host}, anyone who reaches this machine could use the policy. Pass "
                "--token-file or --tls-client-ca, or --allow-anonymous on a network that you trust"
            )
        if not tls:
            log.warning(
                "there is no TLS: the network can read and alter tokens, frames and actions"
            )
    return Access(tokens, tls)


def _is_loopback(host: str) -> bool:
    try:
        found = socket.getaddrinfo(host.strip("[]"), None)
    except (OSError, UnicodeError):
        raise SetupError(f"--host {host!r} is no address or known name") from None
    return all(ipaddress.ip_address(address[0]).is_loopback for *_, address in found)
