"""Flags and variables that would open the door, or serve something else, in silence."""

import pytest

from pi0_server.settings import Settings
from pi0_server.slips import find_slips

SECRET = "0123456789abcdef"


@pytest.mark.parametrize(
    ("flags", "variables", "message"),
    [
        (["--token-file", ""], {"PI0_TOKEN_FILE": "tokens"}, "--token-file is empty"),
        (["--tls-client-ca= ", "--check"], {}, "--tls-client-ca is empty"),
        (["--recipe", ""], {}, "--recipe is empty"),
        (["--checkpoint", "a", "--checkpoint=b"], {}, "--checkpoint is given more than once"),
        (["--token-file", SECRET, "--token-file", "b"], {}, "--token-file is given more than"),
        ([], {"PI0_TOKEN_FILE": "\r"}, "PI0_TOKEN_FILE is empty"),
        ([], {"PI0_TOKENS_FILE": SECRET}, "'PI0_TOKENS_FILE' is no setting; is it PI0_TOKEN_FILE?"),
        ([], {"PI0_TOKEN": SECRET}, "'PI0_TOKEN' is no setting"),
        ([], {"pi0_token-file": SECRET}, "is it PI0_TOKEN_FILE?"),
        ([], {"PIO_TOKEN_FILE": SECRET}, "is it PI0_TOKEN_FILE?"),
        ([], {"\ufeffPI0_TOKEN_FILE": SECRET}, r"'\ufeffPI0_TOKEN_FILE' is no setting"),
        ([], {"PI0_TOKEN_FILE ": SECRET}, "'PI0_TOKEN_FILE ' is no setting"),
        ([], {"export PI0_TOKEN_FILE": SECRET}, "is it PI0_TOKEN_FILE?"),
    ],
)
def test_a_slip_is_named_without_its_value(flags, variables, message):
    (slip,) = find_slips(flags, variables)
    assert message in slip and SECRET not in slip


def test_what_is_meant_passes():
    flags = ["--checkpoint", "a", "--fp8", "--checkpoint=a", "--port", "0", "--port", "1"]
    variables = {"pi0_port": "7", "PI0_CONFIG": "", "_PI0_SERVE_FAILURES": "[]", "PIO_HOME": "x"}
    assert not find_slips([*flags, "--check"], variables)


@pytest.mark.parametrize("service", ["PI0", "PI0_SERVE", "PI0_METRICS", "PI0_OPENPI"])
def test_the_variables_that_kubernetes_injects_change_nothing(monkeypatch, service):
    usual, url = Settings(checkpoint="a"), "tcp://10.0.0.1:80"
    injected = {
        "SERVICE_HOST": "10.0.0.1", "SERVICE_PORT": "80", "SERVICE_PORT_GRPC": "80", "PORT": url,
        "PORT_80_TCP": url, "PORT_80_TCP_PROTO": "tcp", "PORT_80_TCP_PORT": "80",
        "PORT_80_TCP_ADDR": "10.0.0.1",
    }  # fmt: skip
    variables = {f"{service}_{name}": value for name, value in injected.items()}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert not find_slips([], variables) and Settings(checkpoint="a") == usual
