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

ANONYMOUS = "anonymous"


@dataclass(frozen=True)
class Access:
    tokens: Tokens | None = None
    tls: Tls | None = None
    operators: Tokens | None = None
    is_open_on_loopback: bool = False

    @property
    def token_files(self) -> list[Tokens]:
        return [tokens for tokens in (self.tokens, self.operators) if tokens]

    def holder(self, header: str | None) -> str | None:
        """Who an Authorization header is from, or None to refuse it."""
        if self.tokens is None:
            return ANONYMOUS
        return self.tokens.holder(header) or self.operator(header)  # who may want to replay

    def operator(self, header: str | None) -> str | None:
        """The same, for an operator's calls. A token that robots have too never counts."""
        if self.operators is None:
            return ANONYMOUS if self.is_open_on_loopback else None
        return None if self.tokens and self.tokens.holder(header) else self.operators.holder(header)


def read_access(settings: Settings) -> Access:
    tls = None
    if settings.tls_cert and settings.tls_key:
        tls = Tls(settings.tls_cert, settings.tls_key, settings.tls_client_ca)
    elif settings.tls_cert or settings.tls_key or settings.tls_client_ca:
        raise SetupError("TLS needs both --tls-cert and --tls-key")
    tokens = Tokens(settings.token_file) if settings.token_file else None
    operators = None
    if settings.operator_token_file:
        operators = Tokens(settings.operator_token_file, "--operator-token-file")
        if tokens and tokens.shares_a_token_with(operators):
            raise SetupError("a token is in both --token-file and --operator-token-file")
    if not (is_loopback := _is_loopback(settings.host)):
        if not (tokens or settings.tls_client_ca or settings.allow_anonymous):
            raise SetupError(
                f"on {settings.host}, anyone who reaches this machine could use the policy. Pass "
                "--token-file or --tls-client-ca, or --allow-anonymous on a network that you trust"
            )
        if not tls:
            log.warning(
                "there is no TLS: the network can read and alter tokens, frames and actions"
            )
    is_open = is_loopback and not (tokens or settings.tls_client_ca)
    if not (operators or is_open):
        log.info("without --operator-token-file, nobody can list or hold this server's robots")
    return Access(tokens, tls, operators, is_open)


def _is_loopback(host: str) -> bool:
    try:
        found = socket.getaddrinfo(host.strip("[]"), None)
    except (OSError, UnicodeError):
        raise SetupError(f"--host {host!r} is no address or known name") from None
    return all(ipaddress.ip_address(address[0]).is_loopback for *_, address in found)
