"""Tokens and TLS, on both endpoints."""

import json
import ssl
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from socket import create_connection
from types import SimpleNamespace

import grpc
import pytest
import trustme
from grpc_health.v1 import health_pb2, health_pb2_grpc
from websockets import ConnectionClosed, InvalidHandshake, InvalidStatus
from websockets.sync.client import connect

from pi0_client import Controller, Credentials, PolicyClient, ServerUnavailable, Unauthorized
from pi0_model.errors import SetupError
from pi0_server.access import tokens
from pi0_server.access.access import read_access
from pi0_server.settings import Settings
from testkit import reference, wire
from testkit.server_process import COMMAND, ServerProcess, http_get
from testkit.waiting import wait_until
from tests.server.endpoints.test_openpi_port import Robot, run_openpi_client

ARM, FLEET, WRONG = "arm-0123456789abcdef", "fleet-0123456789abcdef", "wrong-0123456789abcdef"


def access_for(**settings):
    return read_access(Settings(checkpoint="unused", **settings))


@pytest.fixture
def token_file(tmp_path, monkeypatch):
    monkeypatch.setattr(tokens, "POLL_SECONDS", 0.01)
    (tmp_path / "tokens").write_text(f"left-arm: {ARM}\n{FLEET}\n")
    return tmp_path / "tokens"


@pytest.fixture
def guarded(serve, policy, token_file):
    with serve(policy, access=access_for(token_file=token_file)) as server:
        yield server


def websocket(server, token=None, **options):
    headers = {"Authorization": f"Api-Key {token}"} if token else None
    return connect(server.openpi_url, additional_headers=headers, **options)


def as_openpi(case):
    return {**case.images, "state": case.state, "prompt": case.prompt}


def gets_a_chunk(address, case, **credentials):
    with PolicyClient(address, credentials=Credentials(**credentials)) as client:
        client.describe(timeout=2 if credentials else 0.5)
        return case.error(client.infer(**case.observation, noise=case.noise).actions) < 1e-4


@pytest.mark.parametrize("token", [None, WRONG, ARM[:-1], "left-arm"])
def test_a_missing_or_wrong_token_gets_nothing(guarded, case, token):
    with pytest.raises(Unauthorized, match="wrong or revoked" if token else "needs a token"):
        gets_a_chunk(guarded.address, case, token=token)
    with grpc.insecure_channel(guarded.address) as channel:  # with no Describe before it
        infer = channel.stream_stream("/pi0.v1.PolicyService/Infer")
        request = wire.request_for(case).SerializeToString()
        with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
            next(infer(iter([request]), metadata=token and [("authorization", f"Bearer {token}")]))
    with pytest.raises(InvalidStatus, match="401"):
        websocket(guarded, token)
    assert wire.metric(guarded, 'pi0_refusals_total{cause="token"}') == 3


def test_a_controller_says_why_it_is_kept_out(guarded):
    with Controller(guarded.address) as robot:
        wait_until(lambda: robot.statistics.problem)
        with pytest.raises(Unauthorized, match="needs a token"):
            robot.wait(0)


def test_right_tokens_work_and_probes_need_none(guarded, case):
    assert gets_a_chunk(guarded.address, case, token=ARM)
    script = """
import sys
from openpi_client.websocket_client_policy import WebsocketClientPolicy
print(WebsocketClientPolicy(sys.argv[1], api_key=sys.argv[2]).get_server_metadata())
"""
    assert run_openpi_client(script, guarded.openpi_url, FLEET) == {}
    with grpc.insecure_channel(guarded.address) as channel:
        assert (
            health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest()).status == 1
        )
    for url in (guarded.metrics_url, guarded.openpi_url.replace("ws", "http")):
        assert http_get(f"{url}/healthz")[0] == 200


def test_revoking_a_token_ends_its_open_streams_and_no_others(guarded, token_file, case):
    with (
        PolicyClient(guarded.address, credentials=Credentials(token=ARM)) as client,
        websocket(guarded, ARM) as revoked,
        websocket(guarded, FLEET) as kept,
    ):
        client.infer(**case.observation)
        assert Robot(revoked).ask(as_openpi(case)).shape == (50, 14)
        token_file.write_text(f"{FLEET}\na line with a typing mistake\n")
        with pytest.raises(ConnectionClosed, match="1008"):
            revoked.recv(60)
        wait_until(lambda: wire.metric(guarded, "pi0_streams") == 1)
        with pytest.raises((Unauthorized, ServerUnavailable), match="revoked"):
            client.infer(**case.observation)
        token_file.unlink()  # as for a moment while it is replaced
        assert Robot(kept).ask(as_openpi(case)).shape == (50, 14)


def test_a_robot_follows_its_rotated_token(guarded, token_file, tmp_path, case):
    (own := tmp_path / "own").write_bytes(b"\xef\xbb\xbf" + ARM.encode() + b"\r\n")
    with Controller(
        guarded.address, stop_and_wait=True, credentials=Credentials(token_file=own)
    ) as robot:
        robot.wait()
        own.write_text(WRONG)
        token_file.write_text(WRONG)
        wait_until(lambda: robot.statistics.moves)
        wait_until(lambda: robot.step(**case.observation) is not None)


@pytest.mark.parametrize(
    "text",
    [
        f"\ufeff# robots\r\n\r\n  left-arm:\t{ARM} \r\n",
        f"left-arm: {ARM}  # since May",
        f"left-arm:\u00a0{ARM}",
    ],
)
def test_token_files_as_people_save_them(token_file, text):
    token_file.write_bytes(text.encode())
    assert access_for(token_file=token_file).holder(f"bearer {ARM}") == "left-arm"


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"short",
        f'"{ARM}"'.encode(),
        f"{ARM} warehouse-left-arm-01".encode(),
        f"warehouse-left-arm-01: # {ARM}".encode(),
        f"{FLEET}left-arm: {ARM}".encode(),
        ARM.encode("utf-16"),
    ],
)
def test_an_unclear_token_file_is_refused_without_showing_it(token_file, content):
    token_file.write_bytes(content)
    with pytest.raises(SetupError, match=r"line 1: expected|holds no token") as refusal:
        access_for(token_file=token_file)
    assert "0123456789" not in str(refusal.value)


NEW = "new-0123456789abcdef"
BEFORE = f"left-arm: {ARM}\n{FLEET}"
# What the file becomes, and the tokens that then get in.
DAMAGE = {
    "a named token, appended with no newline": (f"{BEFORE}right: {NEW}\n".encode(), {ARM, FLEET}),
    "the same, with a name that hides it": (f"{BEFORE}b: {NEW}\n".encode(), {ARM, FLEET}),
    "a bare token, appended with no newline": (f"{BEFORE}{NEW}\n".encode(), {ARM, FLEET}),
    "quotes": (f'left-arm: "{ARM}"\n{NEW}'.encode(), {ARM, NEW}),
    "UTF-16": (BEFORE.encode("utf-16"), {ARM, FLEET}),
    "UTF-16, less a token": (FLEET.encode("utf-16"), {FLEET}),
    "UTF-16, with one commented out": (f"#{ARM}\r\n{FLEET}".encode("utf-16-be"), {FLEET}),
    "UTF-16, with all replaced": (NEW.encode("utf-16"), set()),
    "UTF-16, emptied": ("".encode("utf-16"), set()),
    "zeros, as after a crash": (bytes(64), {ARM, FLEET}),
    "a word": (b"revoked", set()),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_locks_nobody_out_and_still_revokes(serve, policy, token_file, damage):
    content, admitted = DAMAGE[damage]
    token_file.write_text(BEFORE)
    access = access_for(token_file=token_file)

    def holders():
        return {t: name for t in (ARM, FLEET, NEW) if (name := access.holder(f"Bearer {t}"))}

    def save(content):
        token_file.with_suffix(".new").write_bytes(content)
        token_file.with_suffix(".new").replace(token_file)

    with serve(policy, access=access) as server:
        save(content)
        wait_until(lambda: wire.metric(server, "pi0_token_file_problems"))
        assert set(holders()) == admitted and "0123456789" not in str(holders().values())
        save(NEW.encode())
        wait_until(lambda: not wire.metric(server, "pi0_token_file_problems"))
        assert set(holders()) == {NEW}


@pytest.fixture
def pki(tmp_path):
    def issue(name, authority):
        leaf, files = authority.issue_cert("localhost"), SimpleNamespace()
        for kind, blob in (
            ("ca", authority.cert_pem),
            ("certificate", leaf.cert_chain_pems[0]),
            ("key", leaf.private_key_pem),
        ):
            setattr(files, kind, tmp_path / f"{name}.{kind}")
            blob.write_to_path(getattr(files, kind))
        return files

    ours = trustme.CA()
    return SimpleNamespace(
        server=issue("server", ours), robot=issue("robot", ours),
        stranger=issue("stranger", trustme.CA()), issue=issue, authority=ours,
    )  # fmt: skip


def over_tls(server, case, endpoint, ca, certificate=None, key=None, name="localhost"):
    if endpoint == "grpc":
        credentials = Credentials(ca=ca, certificate=certificate, key=key, server_name=name)
        with PolicyClient(server.address, credentials=credentials) as client:
            client.describe(timeout=0.7)
            return client.infer(**case.observation).actions.shape
    context = ssl.create_default_context(cafile=ca)
    if certificate:
        context.load_cert_chain(certificate, key)
    with websocket(server, ssl=context, server_hostname=name) as socket:
        return Robot(socket).ask(as_openpi(case)).shape


KEPT_OUT = (ServerUnavailable, OSError, InvalidHandshake, ConnectionClosed, EOFError)


@pytest.mark.parametrize("endpoint", ["grpc", "openpi"])
def test_mutual_tls_and_replacing_its_files(serve, policy, case, pki, endpoint):
    files, robot, stranger = pki.server, vars(pki.robot), vars(pki.stranger)
    access = access_for(tls_cert=files.certificate, tls_key=files.key, tls_client_ca=files.ca)
    with serve(policy, access=access) as server:
        assert over_tls(server, case, endpoint, **robot) == (50, 14)
        for wrong in (
            {"ca": files.ca},
            stranger | {"ca": files.ca},
            robot | {"ca": stranger["ca"]},
            robot | {"name": "other.invalid"},
        ):
            with pytest.raises(KEPT_OUT):
                over_tls(server, case, endpoint, **wrong)

        files.key.write_text("half written")
        assert over_tls(server, case, endpoint, **robot) == (50, 14)
        renewed = vars(pki.issue("server", trustme.CA()))
        assert over_tls(server, case, endpoint, **renewed) == (50, 14)
        with pytest.raises(KEPT_OUT):
            over_tls(server, case, endpoint, **robot | {"ca": renewed["ca"]})


def test_renewals_in_the_middle_of_handshakes_disturb_none(serve, policy, case, pki):
    """Each handshake is stopped halfway, and goes on only once a renewal has taken effect."""
    files = pki.server
    context = ssl.create_default_context(cafile=files.ca)
    context.set_alpn_protocols(["h2"])

    def shake_hands(address, halfway=lambda: None):
        received, to_send = ssl.MemoryBIO(), ssl.MemoryBIO()
        tls, stops = context.wrap_bio(received, to_send, server_hostname="localhost"), [halfway]
        with create_connection(address.split(":"), 60) as plain:
            while True:
                try:
                    tls.do_handshake()
                    assert tls.read(9)[3] == 4  # the server's HTTP/2 settings: it has finished too
                    return tls.getpeercert()["serialNumber"]
                except ssl.SSLWantReadError:
                    plain.sendall(to_send.read())
                    received.write(data := plain.recv(2**16))
                    assert data
                    if stops:
                        stops.pop()()

    with (
        serve(policy, access=access_for(tls_cert=files.certificate, tls_key=files.key)) as server,
        PolicyClient(
            server.address, credentials=Credentials(ca=files.ca, server_name="localhost")
        ) as client,
        ThreadPoolExecutor(16) as robots,
    ):
        client.describe()
        serials, meeting = [shake_hands(server.address)], threading.Barrier(17, timeout=60)
        for _ in range(10):
            begun = [
                robots.submit(shake_hands, server.address, lambda: (meeting.wait(), meeting.wait()))
                for _ in range(16)
            ]
            meeting.wait()
            pki.issue("server", pki.authority)
            serials.append(shake_hands(server.address))
            meeting.wait()
            assert {handshake.result() for handshake in begun} == {serials[-2]}
        assert len(set(serials)) == 11 and wire.metric(server, "pi0_streams") == 1
        assert case.error(client.infer(**case.observation, noise=case.noise).actions) < 1e-4


def test_the_openpi_port_sends_no_session_ticket(serve, policy, pki):
    """One can hang the handshake of the websockets library's blocking client."""
    access = access_for(tls_cert=pki.server.certificate, tls_key=pki.server.key)
    context = ssl.create_default_context(cafile=pki.server.ca)
    with (
        serve(policy, access=access) as server,
        websocket(server, ssl=context, server_hostname="localhost") as robot,
    ):
        assert Robot(robot).metadata == {} and not robot.socket.session.has_ticket


def test_a_controller_checks_the_name_that_it_looked_up(serve, policy, case, pki, token_file):
    access = access_for(
        tls_cert=pki.server.certificate, tls_key=pki.server.key, token_file=token_file
    )
    with serve(policy, access=access) as server:
        address = server.address.replace("127.0.0.1", "localhost")
        with Controller(address, credentials=Credentials(ca=pki.robot.ca, token=ARM)) as robot:
            robot.wait()
            assert robot.statistics.address == server.address
        with pytest.raises(ServerUnavailable):
            gets_a_chunk(server.address, case)


def test_only_loopback_is_open_to_anonymous_robots(token_file, pki):
    """Nothing listens here: the settings are only read."""
    tls = {"tls_cert": pki.server.certificate, "tls_key": pki.server.key}
    for host in ("127.0.0.1", "localhost", "[::1]"):
        assert access_for(host=host).holder(None) == "anonymous"
    for host, settings in (("0.0.0.0", {}), ("::", {}), ("0.0.0.0", tls)):
        with pytest.raises(SetupError, match="--allow-anonymous"):
            access_for(host=host, **settings)
    assert access_for(host="0.0.0.0", allow_anonymous=True).holder(None)
    assert not access_for(host="0.0.0.0", token_file=token_file, allow_anonymous=True).holder(None)
    assert access_for(host="0.0.0.0", tls_client_ca=pki.server.ca, **tls).tls
    for broken in ({"tls_client_ca": pki.server.ca}, tls | {"tls_key": pki.robot.key}):
        with pytest.raises(SetupError, match="--tls-key"):
            access_for(**broken)


def test_json_logs_name_robots_and_requests_but_no_secret(token_file, case):
    flags = [
        "--checkpoint",
        reference.checkpoint("lerobot_pi0"),
        "--tokenizer",
        reference.TOKENIZER,
    ]
    flags += ["--token-file", token_file, "--log-format", "json", "--log-level", "debug"]
    with ServerProcess(*flags, "--openpi-port", 0) as server:
        server.openpi_url = server.wait_for(r'ws://[^"]+')[0]
        with pytest.raises(InvalidStatus):
            websocket(server, WRONG)
        with websocket(server, FLEET) as socket:
            Robot(socket).ask(as_openpi(case) | {"images": {"a\nforged line": 1}})
        with Controller(server.address, name="a\nb", credentials=Credentials(token=ARM)) as robot:
            robot.wait()
            robot.step(case.images, case.state * 57.3, case.prompt)
            server.wait_for("Check its units")
        metrics = http_get(f"{server.http}/metrics")[1]
    lines = [json.loads(line) for line in server.log.splitlines()]
    (units,) = (line for line in lines if line.get("cause") == "state")
    assert (units["holder"], units["request"], units["robot"]) == ("left-arm", 2, "a\nb")
    assert [line["holder"] for line in lines if line.get("cause") == "camera"] == ["line 2"]
    checked = subprocess.run(
        [*COMMAND, *flags, "--check"], capture_output=True, text=True, check=True
    )
    assert "0123456789" not in server.log + metrics + checked.stdout + checked.stderr
    assert ARM not in repr(Credentials(token=ARM))
