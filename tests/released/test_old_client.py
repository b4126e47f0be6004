"""The client of release 0.2.0, against today's server."""

import asyncio
import contextlib
import json
import os
import subprocess
import sys

import pytest

from pi0_server.access.access import read_access
from pi0_server.settings import Settings
from testkit.keys import write_keys
from testkit.modelled import ModelledLoader
from testkit.policies_file import loaded
from testkit.waiting import wait_until


@pytest.fixture
def replica(serve):
    with contextlib.ExitStack() as stack:

        def start(**settings):
            own = stack.enter_context(contextlib.ExitStack())
            server = own.enter_context(serve(loader=ModelledLoader("zero", slices=0), **settings))
            server.stop = own.close
            return server

        yield start


def test_its_controller_fails_over_in_mid_episode(old_program, replica):
    servers = [replica(checkpoint="v1", policy_name="fold") for _ in range(2)]
    servers = {server.address: server for server in servers}
    old_program("start", *servers)
    servers.pop(old_program("count", 60)["address"]).stop()
    assert [old_program("count", 100)["address"]] == list(servers)


def test_its_controller_takes_a_rolling_update_at_its_next_episode(old_program, replica):
    servers = [replica(checkpoint=name) for name in ("v1", "v2")]
    old_program("start", *(server.address for server in servers))
    before = old_program("count", 10)
    (leaving,) = (server for server in servers if server.address == before["address"])
    drained = asyncio.run_coroutine_threadsafe(leaving.drain(60), leaving.task.get_loop())
    assert old_program("count", 100)["fingerprint"] == before["fingerprint"]
    old_program("reset")
    assert old_program("count", 60)["fingerprint"] != before["fingerprint"]
    drained.result(60)


def test_its_controller_takes_a_live_update_only_between_episodes(old_program, replica, policies):
    server = replica(policies=policies.write(fold="v1"))
    old_program("start", server.address)
    old_program("count", 10)
    policies.write(fold="v2")
    wait_until(lambda: ("fold", "v2", "current") in loaded(server.metrics_url))
    assert old_program("count", 100)["fingerprint"] == "v1"
    old_program("reset")
    assert old_program("count", 60)["fingerprint"] == "v2"


def test_its_clients_and_pi0_load_work_with_tokens_and_tls(
    old_program, new_program, released, serve, policy, tmp_path
):
    settings, credentials = write_keys(tmp_path)
    with serve(policy, access=read_access(Settings(checkpoint="given", **settings))) as server:
        assert old_program("infer", server.address, ca=credentials["ca"]) == "Unauthorized"
        blocking, with_asyncio = old_program("infer", server.address, **credentials)
        assert blocking == with_asyncio == new_program("infer", server.address, **credentials)[0]

        flags = [f"--{name.replace('_', '-')}={file}" for name, file in credentials.items()]
        command = [sys.executable, "-m", "pi0_client.load", server.address, "--json", *flags]
        printed = subprocess.check_output(
            [*command, "--seconds=2"], env=os.environ | released, timeout=120
        )
    assert json.loads(printed)["admitted"] == 1
