"""How a robot proves who it is, and checks who the server is."""

import re
from dataclasses import dataclass, field
from pathlib import Path

import grpc

from pi0_client.errors import PolicyError

File = str | Path | None


@dataclass(frozen=True, kw_only=True)
class Credentials:
    """Files are read at each connection, so they can be replaced while the robot runs."""

    token: str | None = field(default=None, repr=False)
    token_file: File = None
    tls: bool = False  # implied by each of the next three
    ca: File = None  # what signed the server's certificate, if no public authority did
    certificate: File = None  # this robot's, for mutual TLS
    server_name: str | None = None  # the name in the server's certificate, if not its address
    key: File = None

    def __post_init__(self) -> None:
        if self.token is not None and self.token_file is not None:
            raise ValueError("give token or token_file, not both")
        if (self.certificate is None) != (self.key is None):
            raise ValueError("certificate and key go together")

    @property
    def uses_tls(self) -> bool:
        return bool(self.tls or self.ca or self.certificate or self.server_name)

    def metadata(self) -> tuple[tuple[str, str], ...]:
        token = self.token
        if self.token_file is not None:
            token = _read(self.token_file).decode("utf-8-sig", "replace")
        if token is None:
            return ()
        if not re.fullmatch(r"[!-~]+", token.strip()):
            raise PolicyError("the token must be one word of ASCII, alone in its UTF-8 file")
        return (("authorization", f"Bearer {token.strip()}"),)

    def channel(self, address: str, name: str, options: list[tuple[str, object]]) -> grpc.Channel:
        """`name` is what `address` was looked up from: proxies and certificates go by that."""
        if authority := self.server_name or (
            name.removeprefix("dns:///") if name != address else ""
        ):
            options = [*options, ("grpc.default_authority", authority)]
        if not self.uses_tls:
            return grpc.insecure_channel(address, options)
        files = (_read(file) if file else None for file in (self.ca, self.key, self.certificate))
        return grpc.secure_channel(address, grpc.ssl_channel_credentials(*files), options)


ANONYMOUS = Credentials()


def _read(file: str | Path) -> bytes:
    try:
        return Path(file).expanduser().read_bytes()
    except OSError as error:
        raise PolicyError(f"cannot read {file}: {error.strerror}") from error
