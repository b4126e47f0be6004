"""Each message that the troubleshooting page quotes, provoked for real, mostly with the demo."""

import contextlib
import logging
import re
import socket
import threading
import time
from dataclasses import replace
from itertools import pairwise
from unittest import mock

import pytest
import torch

from pi0_client import Controller, Credentials, PolicyError
from pi0_client.commands import ctl
from pi0_client.commands.relay import Faults, Relay
from pi0_demo.simulated_robot import SimulatedRobot
from pi0_model.backends import onednn
from pi0_model.checkpoint.load import open_checkpoint
from pi0_model.engine.device import choose_device
from pi0_model.errors import SetupError
from pi0_server.access.access import Access, read_access
from pi0_server.settings import Settings
from testkit import reference
from testkit.keys import write_keys
from testkit.loading import load_policy
from testkit.waiting import wait_until
from tests.conftest import HeldEngine
from tests.docs.pages import ROOT, read_page

OPEN = Access(is_open_on_loopback=True)


def quotes_under(heading):
    """The code in the first column of a section's tables, if it has several words."""
    quotes, section, is_first_cell = [], None, False
    for before, block in pairwise(read_page(ROOT / "docs/troubleshooting.md")):
        if before.type == "heading_open" and before.tag == "h2":
            section = block.content
        elif block.type == "td_open":
            is_first_cell = before.type == "tr_open"
        elif before.type == "td_open" and is_first_cell and section == heading:
            quotes += [part.content for part in block.children if part.type == "code_inline"]
    return [quote for quote in quotes if " " in quote]


class User:
    """Keeps all that they are told: reasons for standing still, errors, and log lines."""

    def __init__(self, caplog):
        self._caplog, self.told = caplog, []

    def drives(self, policy, until, change=lambda observation: None, pause=None):
        """A simulated robot, until some message has the words `until`.

        `change` may spoil each observation, and `pause` replaces the wait for the next tick.
        """
        robot, earlier_log = SimulatedRobot(seed=1), len(self._caplog.text)

        def tick():
            nonlocal robot
            observation = {"images": robot.frames(), "state": robot.joints(), "prompt": robot.task}
            change(observation)
            try:
                action = policy.step(**observation)
            except PolicyError as error:
                return str(error)
            robot.hold() if action is None else robot.send(action)
            if not robot.is_running():
                robot = SimulatedRobot(seed=1)
                policy.reset()
            robot.wait_for_tick() if pause is None else time.sleep(pause)
            return f"{policy.statistics.problem}\n{self._caplog.text[earlier_log:]}"

        self.told.append(wait_until(lambda: until in (message := tick()) and message))

    def tries(self, address, until, change=lambda observation: None, pause=None, **options):
        with Controller(address, **options) as policy:
            self.drives(policy, until, change, pause)

    @contextlib.contextmanager
    def is_refused(self):
        with pytest.raises(SetupError) as refusal:
            yield
        self.told.append(str(refusal.value))

    def has_seen_all_of(self, heading):
        everything, quotes = "\n".join([*self.told, self._caplog.text]), quotes_under(heading)
        patterns = {".*".join(map(re.escape, quote.split("..."))): quote for quote in quotes}
        assert quotes and [q for p, q in patterns.items() if not re.search(p, everything)] == []


@pytest.fixture
def user(caplog):
    caplog.set_level(logging.INFO)
    return User(caplog)


@pytest.fixture(scope="module")
def demo():
    return load_policy(Settings(checkpoint="demo", device="cpu"))


def replacing(name, new):
    return lambda observation: observation.update({name: new(observation[name])})


def cannot_connect(user, serve, demo, folder):
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        user.tries(address := f"127.0.0.1:{port.getsockname()[1]}", "refused")
        port.listen()
        user.tries(address, "in time")
    may_load = threading.Event()
    with serve(lambda: may_load.wait(60) and demo) as server:
        user.tries(server.address, "loading")
        may_load.set()
        user.tries(server.metrics_url.removeprefix("http://"), "http1")
        user.tries(server.address, "TLS", credentials=Credentials(tls=True))
    guards, keys = write_keys(folder)
    with serve(demo, access=read_access(Settings(checkpoint="demo", **guards))) as server:
        for words, credentials in {
            "TLS": {},
            "VERIFY": {"tls": True},
            "Hostname": keys | {"server_name": "gpu"},
            "needs": {"ca": keys["ca"]},
            "wrong": {"ca": keys["ca"], "token": "x" * 20},
        }.items():
            user.tries(server.address, words, credentials=Credentials(**credentials))


def finds_the_wrong_policy(user, serve, demo, policies):
    with serve(policies=policies.write(fetch="demo", bring="demo")) as server:
        user.tries(server.address, "choose")
        user.tries(server.address, "choose", policy="fold")
    other = replace(demo, fingerprint="other")
    with serve(demo) as first, serve(other) as second:
        user.tries([first.address, second.address], "different")
    with serve(demo) as first:
        policy, robot = Controller(first.address, stop_and_wait=True), SimulatedRobot(seed=1)
        wait_until(lambda: policy.step(robot.frames(), robot.joints(), robot.task) is not None)
    with policy, serve(other, port=int(first.address.rpartition(":")[2])):
        user.drives(policy, "another checkpoint")


def has_faults_of_its_own(user, address):
    for words, change in {
        "prompt changed": replacing("prompt", lambda prompt: prompt + " " * (time.time_ns() % 9)),
        "unknown": replacing("images", lambda images: {"front": images["top"]}),
        "missing": replacing("images", lambda images: {"top": images["top"]}),
        "uint8": replacing("images", lambda images: {k: v * 1.0 for k, v in images.items()}),
        "old": lambda observation: observation.update(stamps={"top": time.monotonic() - 2}),
        "values": replacing("state", lambda state: state[:2]),
        "outside": replacing("state", lambda state: state * 1000),
        "empty": replacing("prompt", lambda prompt: ""),
    }.items():
        user.tries(address, words, change)
    user.tries(address, "Hz", hz=30)
    user.tries(address, "limits", limits=(0, 0.01))
    user.tries(address, "max_step", max_step=1e-6)
    user.tries(address, "paused", pause=0.3)
    with Controller(address, stop_and_wait=True, replan_after=25) as policy:
        user.drives(policy, "reset()", lambda observation: policy.reset())
        last = {}

        def freeze_later(observation):
            if policy.statistics.chunks < 2:
                last["top"] = observation["images"]["top"]
            observation["images"] |= last

        user.drives(policy, "frozen", freeze_later)
    assert ctl.main(["hold", address, "--all"]) == 0
    user.tries(address, "holds this robot")


def test_the_arm_does_not_move(user, serve, demo, tmp_path, policies):
    cannot_connect(user, serve, demo, tmp_path)
    finds_the_wrong_policy(user, serve, demo, policies)
    with serve(demo, access=OPEN) as server:
        has_faults_of_its_own(user, server.address)
    user.has_seen_all_of("The arm does not move")


def test_it_jerks(user, serve, demo):
    with serve(demo) as server:
        for words, pause in {"faster than": 0, "but hz is": 0.05, "paused": 0.3}.items():
            user.tries(server.address, words, pause=pause)
        with Relay(server.address, Faults(jitter=(0.1, 0.15))) as relay:
            user.tries(relay.address, "jump", rtc=False)
    user.has_seen_all_of("It jerks, or stops and starts")


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="no path to fall back from")
def test_the_server_is_slow(user, serve):
    with mock.patch.object(onednn.OneDnn, "weight", side_effect=RuntimeError("no compiler")):
        demo = load_policy(Settings(checkpoint="demo", device="cpu"))
    engine = HeldEngine(demo.engine)
    engine.cost_by_batch = lambda batch: 0.3  # so that one robot fills it, on any machine
    with serve(replace(demo, engine=engine)) as server, Controller(server.address) as first:
        wait_until(lambda: first.description)
        user.tries(server.address, "full")
        engine.gate.clear()
        try:
            user.drives(first, "stuck")
        finally:
            engine.gate.set()
    user.has_seen_all_of("The server is slow")


def test_start_up_asks_a_question(user, serve, demo, editable):
    undated = editable("lerobot_pi0")
    with undated.json() as config:
        for key in [k for k in config if re.search("relative|feature_names|max_delay|memory", k)]:
            del config[key]
    with user.is_refused():
        undated.open()
    forked = editable("lerobot_pi0")
    with forked.json() as config:
        config["loss_weight"] = 2
    with user.is_refused():
        forked.open()
    base = editable("lerobot_pi0")
    base.write_recipe(action_statistics={})
    with user.is_refused():
        base.open()
    own = editable("openpi_pi05_droid")
    with user.is_refused():
        own.open(config=None)
    robot = {"cameras": [{"key": "top"}], "state_dim": 8, "action_dim": 8, "action_horizon": 15}
    own.write_recipe(**robot)
    with user.is_refused():
        own.open(config=None)
    with user.is_refused():
        open_checkpoint("demo", tokenizer=reference.TOKENIZER)
    with user.is_refused():
        read_access(Settings(checkpoint="demo", host="0.0.0.0"))
    with serve(demo) as first, user.is_refused():
        serve(demo, port=int(first.address.rpartition(":")[2])).__enter__()
    with user.is_refused():
        choose_device("cuda:99")
    user.has_seen_all_of("Start-up asks a question")


def test_an_update_did_not_take_effect(user, serve, policies, tmp_path, capsys):
    def lists(words):
        def output():
            ctl.main(["robots", server.address])
            return words in (printed := "".join(capsys.readouterr())) and printed

        user.told.append(wait_until(output))

    (tmp_path / "slower.json").write_text('{"control_hz": 30, "num_steps": 10}')
    with (
        serve(access=OPEN, policies=policies.write(fetch="demo")) as server,
        Controller(server.address, policy="fetch") as policy,
    ):
        wait_until(lambda: policy.description)
        policies.path.write_text("{")
        lists("JSON")
        policies.write(fetch="./runs/missing")
        lists("cannot load")
        policies.write(fetch={"checkpoint": "demo", "recipe": "slower.json"})
        lists("(old)")
        policy.reset()
        user.drives(policy, "keeps its old")
    user.has_seen_all_of("An update did not take effect")
