"""The flags that our commands share."""

import argparse

from pi0_client.credentials import Credentials

_WITH_VALUES = "token_file", "ca", "certificate", "key", "server_name"


def add_credentials(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("credentials, as in docs/security.md")
    for name in _WITH_VALUES:
        group.add_argument(f"--{name.replace('_', '-')}")
    group.add_argument("--tls", action="store_true")


def read_credentials(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> Credentials:
    try:
        return Credentials(**{name: getattr(arguments, name) for name in (*_WITH_VALUES, "tls")})
    except ValueError as error:
        parser.error(str(error))
