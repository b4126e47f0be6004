"""The flags that our commands share."""

import argparse
from importlib.metadata import version

from pi0_client.credentials import Credentials
from pi0_client.wire.names import read_policy_name

_WITH_VALUES = {
    "token_file": ("FILE", "holds the token that the server wants"),
    "ca": ("FILE", "the authority that signed the server's certificate"),
    "certificate": ("FILE", "this client's, for mutual TLS"),
    "key": ("FILE", "that certificate's private key"),
    "server_name": ("NAME", "in the server's certificate, if it is not the address"),
}


class _PrintVersion(argparse.Action):
    """It is looked up only when asked for, so that a command also runs from a bare checkout."""

    def __call__(self, parser: argparse.ArgumentParser, *_: object) -> None:
        print(parser.prog, version("pi0-serve"))
        parser.exit()


def add_version(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--version", action=_PrintVersion, nargs=0, help="print it, and exit")


def add_policy(parser: argparse.ArgumentParser, help: str = "if the server has several") -> None:
    parser.add_argument("--policy", metavar="NAME", type=policy_name, help=help)


def policy_name(text: str) -> str:
    try:
        return read_policy_name(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def add_credentials(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("credentials, as in docs/security.md")
    for name, (metavar, meaning) in _WITH_VALUES.items():
        group.add_argument(f"--{name.replace('_', '-')}", metavar=metavar, help=meaning)
    group.add_argument("--tls", action="store_true", help="for a public authority's certificate")


def read_credentials(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> Credentials:
    try:
        return Credentials(**{name: getattr(arguments, name) for name in (*_WITH_VALUES, "tls")})
    except ValueError as error:
        parser.error(str(error))
