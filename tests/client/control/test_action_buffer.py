"""When chunks are asked for, and which of them are used."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.client.control.robot import HORIZON, HZ, STEP, Robot, straight_on

EVENTS = st.sampled_from(["nothing", "reset", "pause", "prompt"])


@settings(max_examples=100)
@given(
    st.integers(1, HORIZON),
    st.booleans(),
    st.lists(st.tuples(st.integers(1, 60), st.integers(1, 120), EVENTS), max_size=12),
)
def test_no_step_runs_twice_or_is_skipped_whatever_happens_to_replies(replan, stops, script):
    robot, prompt, dropped_at = Robot(replan_after=replan, stop_and_wait=stops), "go", 0
    for ticks, delay, event in script:
        for _ in range(ticks):
            if robot.tick(delay, prompt=prompt) is not None:
                assert robot.taken[-1].issued_at > dropped_at
        if event == "reset":
            robot.loop.reset(robot.now)
        if event in ("reset", "prompt") or (event == "pause" and not stops):
            dropped_at = robot.now
        prompt += "!" * (event == "prompt")
        robot.now += event == "pause"
    steps = [round(x / STEP) for x, _ in robot.path]
    assert steps == list(range(1, len(steps) + 1))


@settings(max_examples=60)
@given(st.booleans(), st.lists(st.integers(1, 60), max_size=12), st.integers(0, 99))
def test_a_policy_that_changes_its_mind_never_makes_the_robot_jump(steers, delays, seed):
    """Without `steers` it is π0-FAST, or `trained` past its longest delay."""
    robot, random = Robot(), np.random.default_rng(seed)
    robot.steers = steers

    def another_way(state):
        return straight_on(state) + np.outer(np.arange(HORIZON), (0, random.uniform(-STEP, STEP)))

    def steered_gently(state):
        ticket, actions = robot.tickets[-1], another_way(state)
        if held := ticket.delay_steps * steers:
            actions += ticket.leftover[held - 1] - actions[held - 1]
        return actions

    robot.plan = steered_gently
    robot.run(3)
    for delay in delays:
        robot.run(30, delay)
    assert robot.longest_step() <= 1.5 * STEP + 1e-6


@pytest.mark.parametrize("delay", [1, 10, 23])
def test_it_replans_at_half_the_horizon_and_never_starves(delay):
    robot = Robot()
    robot.model_seconds = delay / HZ
    robot.run(500, delay)
    assert robot.statistics.starved_ticks == robot.statistics.dropped_chunks == 0
    assert set(np.diff([ticket.executed for ticket in robot.tickets[:-1]])) <= {24, 25}
    ticket = robot.tickets[-1]
    assert round(ticket.leftover[0, 0] / STEP) == ticket.executed + 1
    assert ticket.delay_steps in (delay, delay + 1)
    assert ticket.deadline - ticket.issued_at == pytest.approx(len(ticket.leftover) / HZ)


def test_it_asks_earlier_when_chunks_are_slow_and_later_again_when_they_are_not():
    robot = Robot(replan_after=37)
    robot.run(300, delay=20)
    starved_while_learning = robot.statistics.starved_ticks
    robot.run(500, delay=20)
    assert robot.statistics.starved_ticks == starved_while_learning
    robot.run(600, delay=2)
    assert robot.tickets[-1].executed - robot.tickets[-2].executed == 37


def test_one_slow_chunk_does_not_move_the_estimate():
    robot = Robot()
    robot.run(90, delay=3)
    robot.run(25, delay=45)
    robot.run(100, delay=3)
    assert robot.tickets[-1].delay_steps <= 4 and len(robot.tickets[-1].leftover) == 25


def test_a_slow_first_chunk_widens_what_the_second_must_continue():
    robot = Robot()
    robot.model_seconds = 0.41
    robot.run(2, delay=20.5)
    assert (robot.run_until_it_asks(1).delay_steps, robot.statistics.delay_steps) == (21, None)


def test_a_cpu_server_that_takes_five_seconds_gives_a_still_robot_whole_chunks():
    robot = Robot()
    robot.model_seconds = 5
    robot.run(2000, delay=5 * HZ)
    assert robot.taken[0] is robot.tickets[0]
    assert robot.tickets[-1].executed - robot.tickets[-2].executed == HORIZON


def test_a_slow_chunk_is_dropped_if_the_robot_was_moved_meanwhile():
    robot = Robot()
    robot.model_seconds = 8
    robot.run(100, delay=8 * HZ)
    robot.state = np.float32([0.3, 0.3])
    robot.run(310, delay=8 * HZ)
    assert not robot.path and "had moved" in robot.statistics.problem
    robot.run(400)
    np.testing.assert_allclose(robot.path[0], (0.3 + STEP, 0.3))


def test_sensor_noise_is_no_movement_even_in_a_joint_that_barely_moved_in_training():
    robot = Robot()
    narrow = type(robot.description.state_ranges)((0, 0, 0), (1, 1e-4, 1))
    robot.description = type(robot.description)(
        **vars(robot.description) | {"state_ranges": narrow}
    )
    robot.state, robot.model_seconds = np.zeros(3, np.float32), 1
    robot.plan = lambda state: straight_on(state[:2])
    robot.tick(delay=HZ)
    robot.state = robot.state + 0.005
    assert robot.run(HZ)[-1] is not None


@pytest.mark.parametrize("history", [[], [(10, 3)], [(70, 3)], [(90, 3), (100, 150)]])
@pytest.mark.parametrize("held_up_ticks", [50, 400])
def test_a_chunk_that_was_held_up_is_dropped_even_the_first(history, held_up_ticks):
    robot = Robot()
    for ticks, delay in history:
        robot.run(ticks, delay)
    held_up = robot.run_until_it_asks(held_up_ticks)
    robot.run(500, delay=3)
    assert held_up not in robot.taken and robot.taken[-1].issued_at > held_up.issued_at


def test_a_slow_first_chunk_does_not_loosen_the_limit_for_the_second():
    robot = Robot()
    robot.model_seconds = 8
    robot.tick(delay=8 * HZ)
    robot.model_seconds = 0.02
    second = robot.run_until_it_asks(4 * HZ)
    robot.run(300)
    assert robot.taken[0] is robot.tickets[0] and second not in robot.taken


def test_a_link_that_is_always_slow_is_used_from_its_third_chunk():
    robot = Robot()
    robot.run(500, delay=100)
    assert robot.taken[0] is robot.tickets[2]


@pytest.mark.parametrize(("row", "is_taken"), [(25, False), (10, True)])
def test_a_chunk_may_not_spring_back_where_steering_ends_but_a_gripper_may_snap(row, is_taken):
    robot = Robot()
    robot.run(10)
    snap = np.outer(np.arange(HORIZON) >= row, (0, 1)).astype(np.float32)
    robot.plan = lambda state: straight_on(state) + snap
    ticket = robot.run_until_it_asks(1)
    robot.run(3)
    assert (ticket in robot.taken) == is_taken


def test_stop_and_wait_runs_n_steps_of_each_chunk():
    robot = Robot(replan_after=4, stop_and_wait=True)
    moved = [action is not None for action in robot.run(12, delay=2)]
    assert moved == [False, False, True, True, True, True] * 2
    assert robot.tickets[1].deadline is None and robot.statistics.starved_ticks == 0
