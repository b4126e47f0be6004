"""Addresses as people type them."""

import socket

import pytest

from pi0_client import Controller, PolicyClient, ServerUnavailable
from pi0_client.link.channel import read_addresses


@pytest.mark.parametrize("given", ["a:1,b:2", " a:1, b:2,", ["a:1,b:2"], ("a:1 ", "b:2")])
def test_lists_and_commas_are_the_same(given):
    assert read_addresses(given) == ["a:1", "b:2"]


@pytest.mark.parametrize("client", [Controller, PolicyClient])
@pytest.mark.parametrize(
    ("given", "advice"),
    [
        ("http://127.0.0.1:50051/", "write '127.0.0.1:50051'"),
        (("127.0.0.1", 50051), "one text"),
        ("", "give the address"),
    ],
)
def test_what_is_no_address_is_refused_at_once(client, given, advice):
    with pytest.raises(ValueError, match=advice):
        client(given)


def test_a_wrong_port_is_explained(replica):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        for address, advice in (
            (f"127.0.0.1:{unused.getsockname()[1]}", "Is pi0-serve running"),
            (replica().metrics_url.split("/")[2], "the gRPC port is"),
        ):
            with PolicyClient(address, timeout=0.3) as client:
                with pytest.raises(ServerUnavailable, match=advice):
                    client.describe()
