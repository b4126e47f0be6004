"""TLS for both endpoints. New connections use the files as they are now."""

import logging
import ssl
import time
from pathlib import Path
from typing import Any

import grpc

from pi0_model.errors import SetupError

log = logging.getLogger(__name__)

_HANDOVER_SECONDS = 0.03  # open streams may stall too, so well under a Controller's patience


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

    def for_grpc(self) -> grpc.ServerCredentials:
        in_use = self._files

        def configuration() -> grpc.ServerCertificateConfiguration:
            certificate, key, *client_ca = in_use
            return grpc.ssl_server_certificate_configuration([(key, certificate)], *client_ca)

        def renewed() -> grpc.ServerCertificateConfiguration | None:
            nonlocal in_use
            self._refresh()
            if in_use is self._files:
                return None
            in_use = self._files
            # gRPC frees the old one even if a handshake is about to take it, and then crashes
            # (github.com/grpc/grpc/issues/36693). Its lock holds later ones back meanwhile.
            time.sleep(_HANDOVER_SECONDS)
            return configuration()

        fetcher: Any = renewed  # the stubs do not know that None means unchanged
        return grpc.dynamic_ssl_server_credentials(configuration(), fetcher, self._mutual)

    def for_asyncio(self) -> ssl.SSLContext:
        def use_the_latest(connection: Any, *_: object) -> None:
            self._refresh()
            connection.context = self._context

        listening = self._new_context()
        listening.sni_callback = use_the_latest
        # A resumed session would skip the check against an authority that has since been replaced.
        listening.options |= ssl.OP_NO_TICKET
        listening.num_tickets = 0
        return listening

    def _refresh(self) -> None:
        try:
            self._load()
        except OSError as error:  # such as between the writes of a certificate and its key
            if (problem := self._problem(error)) != self._complaint:
                self._complaint = problem
                log.error("%s; keeping the earlier ones", problem)

    def _load(self) -> None:
        while (files := self._read()) != self._files:
            context = self._new_context()
            if self._read() == files:  # or else what it checked may not be what we read
                self._context, self._files = context, files

    def _read(self) -> list[bytes]:
        return [path.read_bytes() for path in self._paths]

    def _new_context(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(self._paths[0], self._paths[1], password="")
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
