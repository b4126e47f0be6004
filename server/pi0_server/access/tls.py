"""TLS for both endpoints. New connections use the files as they are now."""

import logging
import ssl
from pathlib import Path

from pi0_model.errors import SetupError

log = logging.getLogger(__name__)

_PROTOCOLS = ("h2", "http/1.1")  # of the gRPC port, and of the openpi port


class Tls:
    def __init__(self, certificate: Path, key: Path, client_ca: Path | None) -> None:
        self._paths = [path.expanduser() for path in (certificate, key, client_ca) if path]
        self._mutual = client_ca is not None
        self._complaint = ""
        self._files: list[bytes] = []
        try:
            self._load()
        except OSError as error:
            raise SetupError(self._problem(error)) from None

    def context(self, protocol: str) -> ssl.SSLContext:
        """For one new connection. A renewal makes new contexts and never alters one, so it cannot
        disturb a handshake, and no session from before it can be resumed."""
        self._refresh()
        return self._contexts[protocol]

    def _refresh(self) -> None:
        try:
            self._load()
        except OSError as error:  # such as between the writes of a certificate and its key
            if (problem := self._problem(error)) != self._complaint:
                self._complaint = problem
                log.error("%s; keeping the earlier ones", problem)

    def _load(self) -> None:
        while (files := self._read()) != self._files:
            contexts = {protocol: self._new_context(protocol) for protocol in _PROTOCOLS}
            if self._read() == files:  # or else what it checked may not be what we read
                self._contexts, self._files = contexts, files

    def _read(self) -> list[bytes]:
        return [path.read_bytes() for path in self._paths]

    def _new_context(self, protocol: str) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(self._paths[0], self._paths[1], password="")
        context.set_alpn_protocols([protocol])
        # openpi's client reads and writes on two threads, and can hang if a ticket comes then.
        context.num_tickets = 0
        if self._mutual:
            context.verify_mode = ssl.CERT_REQUIRED
            context.load_verify_locations(self._paths[2])
        return context

    @staticmethod
    def _problem(error: OSError) -> str:
        return (
            "--tls-cert, --tls-key and --tls-client-ca must be readable PEM files, with an "
            f"unencrypted key that matches the certificate ({error.strerror})"
        )
