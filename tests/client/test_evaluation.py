"""Joints by name, seeds, leftovers, pending actions and many environments."""

import asyncio
import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis.extra import numpy as arrays

from pi0_client import (
    AsyncPolicyClient,
    Controller,
    InvalidObservation,
    Observation,
    PolicyClient,
    PolicyError,
    PolicyTimeout,
    UnsafeAction,
)
from pi0_client.wire.matrices import read_values, write_matrix
from pi0_proto import policy_pb2 as pb
from testkit import modelled
from testkit.waiting import wait_until
from tests.client.control.robot import STEP, Robot

NAMES = tuple(f"joint{i}" for i in range(14))
IMAGES = dict.fromkeys(
    ("cam_high", "cam_left_wrist", "cam_right_wrist"), np.zeros((8, 8, 3), np.uint8)
)
BACKWARDS = {name: i / 16 for i, name in reversed(list(enumerate(NAMES)))}


@pytest.fixture(scope="module", params=[NAMES, ()], ids=["named", "only actions named"])
def echo(request, serve):
    """Its first action is the state."""
    policy = modelled.modelled_policy({8: 0.005}, state_names=request.param, action_names=NAMES)
    with serve(policy) as server:
        yield server.address


def next_action(controller, *observation):
    while (action := controller.step(*observation)) is None:
        controller.wait()
    return action


def test_joints_go_by_name_in_any_order(echo):
    with PolicyClient(echo) as client, Controller(echo, stop_and_wait=True) as controller:
        chunk = client.infer(IMAGES, BACKWARDS, "go")
        assert chunk.actions[0].tolist() == [i / 16 for i in range(14)]
        assert chunk.named_actions[0] == BACKWARDS
        assert next_action(controller, IMAGES, BACKWARDS, "go") == BACKWARDS
        assert controller.pending()[:2, 0].tolist() == [1, 2]
        misnamed = {name.replace("joint3", "elbow"): 0 for name in NAMES}
        for call in (client.infer, controller.step):
            with pytest.raises(InvalidObservation, match=r"lacks \['joint3'\].*unknown \['elbow"):
                call(IMAGES, misnamed, "go")
        assert controller.pending().shape == (0, 14)


def test_a_seed_repeats_a_run_but_not_an_episode(server, case):
    def run(seed):
        with Controller(server.address, stop_and_wait=True, replan_after=1, seed=seed) as policy:
            actions = []
            for _ in range(2):
                actions += [next_action(policy, *case.observation.values()) for _ in range(2)]
                policy.reset()
        return np.array(actions)

    first = run(0)
    assert (first == run(0)).all() and (first != run(1)).any()
    assert len(np.unique(first[:, 0])) == 4


def test_a_chunk_continues_its_leftover(server, case):
    with PolicyClient(server.address) as client:
        leftover = client.infer(**case.observation, seed=0).actions[10:]
        free = client.infer(**case.observation, seed=1, leftover=leftover[:0])
        steered = client.infer(**case.observation, seed=1, leftover=leftover, delay_steps=5)
    assert (free.continued_steps, steered.continued_steps) == (0, 5)
    gaps = [np.abs(chunk.actions[:5] - leftover[:5]).mean() for chunk in (free, steered)]
    assert gaps[1] < 0.3 * gaps[0]


@pytest.mark.parametrize(
    "guard",
    [
        {"limits": (-1, 10.5 * STEP)},
        {"limits": ({"y": -1, "x": -1}, {"y": 0, "x": 10.5 * STEP})},
        {"max_step": {"y": 0.1, "x": 1}},
    ],
)
def test_pending_actions_end_where_a_guard_would_raise(guard):
    robot = Robot(**guard)
    plan = robot.plan(robot.state)
    plan[10:, 1] = 0.5
    robot.plan = lambda _: plan.copy()
    robot.run(3)
    np.testing.assert_array_equal(robot.loop.pending(), plan[2:10])
    robot.run(8)
    with pytest.raises(UnsafeAction):
        robot.tick()


def test_many_environments_share_a_few_threads(echo):
    before, during = threading.active_count(), []

    def observations():
        for number in range(200):
            during.append(threading.active_count())
            yield Observation(IMAGES, BACKWARDS | {"joint1": number / 256}, "go")

    with PolicyClient(echo) as client:
        chunks = client.infer_many(observations())
    assert [chunk.actions[0, 1] * 256 for chunk in chunks] == list(range(200))
    assert max(chunk.timings.batch_size for chunk in chunks) > 1
    assert max(during) - before < 12  # with the server's, which is in this process


def test_many_observations_give_what_each_gives_alone(server, case):
    good = Observation(**case.observation, noise=case.noise)

    async def run():
        async with AsyncPolicyClient(server.address) as client:
            with pytest.raises(InvalidObservation, match="expected 14"):
                await client.infer_many([good, good._replace(state=[0]), good])
            return await client.infer_many([good] * 3)

    assert [case.error(chunk.actions) < 1e-4 for chunk in asyncio.run(run())] == [True] * 3


def test_many_observations_time_out_and_can_be_closed(held, case):
    held.engine.gate.clear()
    observations = [Observation(**case.observation)] * 2
    with PolicyClient(held.address) as client:
        client.describe()
        with pytest.raises(PolicyTimeout):
            client.infer_many(observations, timeout=0.2)
        wait_until(lambda: held.engine.batches)
        threading.Timer(0.2, client.close).start()
        with pytest.raises(PolicyError, match="closed"):
            client.infer_many(observations)


@given(
    arrays.arrays(
        "f4", arrays.array_shapes(min_dims=2, max_dims=2, min_side=0), elements={"allow_nan": False}
    )
)
def test_a_matrix_is_written_as_protobuf_writes_floats(values):
    written, (rows, columns) = pb.Matrix(), values.shape
    write_matrix(written, np.asfortranarray(values, np.float64))
    expected = pb.Matrix(rows=rows, columns=columns, values=values.ravel().tolist())
    assert written.SerializeToString() == expected.SerializeToString()
    np.testing.assert_array_equal(read_values(expected), values.ravel())
