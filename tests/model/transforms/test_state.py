"""Which entries of a robot's state the policy takes, and which of them are pinned."""

from dataclasses import replace

import msgpack
import numpy as np
import pytest
from websockets.sync.client import connect

from pi0_client import Controller, InvalidObservation, PolicyClient
from pi0_model.errors import SetupError
from pi0_model.recipe import Statistics
from pi0_model.transforms.normalization import constant_dimensions
from testkit import reference

LIBERO, DROID = "openpi_pi05_libero", "openpi_pi05_droid"
INDICES = [9, 0, 1, 2, 8, 7, 6, 4]


def ask_openpi_port(server, observation):
    def pack(array):
        header = {b"__ndarray__": True, b"dtype": array.dtype.str, b"shape": array.shape}
        return header | {b"data": array.tobytes()}

    with connect(server.openpi_url, proxy=None) as socket:
        socket.recv()
        socket.send(msgpack.packb(observation, default=pack))
        reply = socket.recv(30)
    return reply if isinstance(reply, str) else tuple(msgpack.unpackb(reply)["actions"][b"shape"])


def test_selected_entries_give_openpis_actions_and_are_named_as_sent(make_policy, serve):
    name = "openpi_pi0_libero_lora"  # π0, with actions that are relative to the selected state
    case, names = reference.cases(name)["basic"], list("abcdefghij")
    sent = np.full(10, 4096, np.float32)
    sent[INDICES] = case.state
    recipe = {"state_dim": 10, "state_indices": INDICES, "state_names": names}
    policy = make_policy(name, recipe, num_steps=case.num_steps)
    with serve(policy) as server, PolicyClient(server.address) as client:
        assert (
            case.error(client.infer(case.images, sent, case.prompt, noise=case.noise).actions)
            < 1e-4
        )
        assert (client.describe().state_dim, client.describe().state_names) == (10, tuple(names))
        ranges = policy.description.state_ranges
        assert all(
            each.low <= value <= each.high
            for each, value in zip(ranges, sent, strict=True)
            if value == 4096
        )
        assert ranges[9].high == pytest.approx(policy.transforms.recipe.state_statistics.q99[0])
        observation = case.images | {"prompt": case.prompt}
        assert ask_openpi_port(server, observation | {"state": sent}) == (50, 7)
        assert "expected (10,)" in ask_openpi_port(server, observation | {"state": case.state})
        sent[9] = 90
        with pytest.raises(InvalidObservation, match="'j' is 90"):
            client.infer(case.images, sent, case.prompt)


@pytest.mark.parametrize(
    ("indices", "cause"),
    [([*INDICES[1:], 10], "has 10, but counts from 0"), (INDICES[:5], "state_indices selects 5")],
)
def test_a_selection_that_does_not_fit_is_refused(editable, indices, cause):
    copy = editable("openpi_pi0_libero_lora")
    copy.write_recipe(state_dim=10, state_indices=indices)
    with pytest.raises(SetupError, match=cause):
        copy.open()


def test_a_policy_that_never_reads_the_state_takes_any_or_none(make_policy, serve):
    case = reference.cases(LIBERO)["basic"]
    policy = make_policy(LIBERO, num_steps=case.num_steps)
    assert not policy.description.state_ranges
    with serve(policy) as server, PolicyClient(server.address) as client:
        for state in ([], np.zeros(9), np.full(8, 4096)):
            chunk = client.infer(case.images, state, case.prompt, noise=case.noise)
            assert case.error(chunk.actions) < 1e-4
        for state in ({}, {"observation/state": np.zeros(3)}):
            assert ask_openpi_port(server, case.images | {"prompt": "go"} | state) == (10, 7)
        with Controller(server.address, hz=2) as robot:
            while (action := robot.step(case.images, [], case.prompt)) is None:
                robot.wait()
        assert action.shape == (7,)


def test_it_needs_no_state_statistics_but_relative_actions_do_need_the_state(editable):
    copy = editable(LIBERO)
    with copy.json("assets/physical-intelligence/libero/norm_stats.json") as document:
        del document["norm_stats"]["state"]
    assert copy.open().transforms().prepare([], np.zeros(0, np.float32), "go").tokens.size
    copy.write_recipe(relative_actions=[True] * 7)
    with pytest.raises(ValueError, match="0 values, expected 8"):
        copy.open().transforms().prepare([], np.zeros(0, np.float32), "go")


def test_a_locked_joint_with_a_deviation_from_rounding_is_pinned(editable):
    copy, case = editable(DROID), reference.cases(DROID)["basic"]
    with copy.json("assets/droid/norm_stats.json") as document:
        for name, value in {"q01": -1.5653, "q99": -1.5653, "mean": -1.5652, "std": 6.9e-4}.items():
            document["norm_stats"]["state"][name][2] = value
    transforms, prompts = copy.open().transforms(), set()
    for noise in (-1e-5, 0, 1e-5):
        case.state[2] = -1.5653 + noise
        prompts.add(tuple(case.prepare(transforms).tokens))
    assert len(prompts) == 1


def test_a_joint_that_seldom_moved_is_not():
    gripper = Statistics(mean=(0.995,), std=(0.07,), q01=(1.0,), q99=(1.0,))
    assert not constant_dimensions(gripper)
    assert not constant_dimensions(replace(gripper, std=(1e-4,), min=(0.99,), max=(1.0,)))
