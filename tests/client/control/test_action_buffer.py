"""When chunks are asked for, and which of them are used."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pi0_client import Ranges
from pi0_client.control.continuity import Continuity
from pi0_client.control.options import Options
from tests.client.control.robot import DESCRIPTION, HORIZON, HZ, STEP, Robot, straight_on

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


def test_a_robot_that_is_moved_after_running_out_does_not_snap_back():
    robot = Robot()
    robot.run(20)
    robot.model_seconds = 5
    robot.run_until_it_asks(5 * HZ)
    robot.run(100, delay=5 * HZ)
    robot.state = robot.state + np.float32([0, 0.6])
    robot.run(500, delay=5 * HZ)
    assert robot.state[1] == pytest.approx(0.6) and robot.state[0] > 0.6


@pytest.mark.parametrize(
    ("state_ranges", "noise"),
    [
        (Ranges((0, 0, 0), (1, 1e-4, 1)), (0, 5e-4, 0)),  # a joint that barely moved in training
        (Ranges((0, 0, -1), (1, 1, 1)), (0, 0, 0.5)),  # a force or a velocity
        (None, (0.1, 0.1, 0.1)),  # degrees, perhaps
    ],
)
def test_sensor_noise_is_no_movement(state_ranges, noise):
    robot = Robot(
        replace(DESCRIPTION, state_dim=3, state_names=("x", "y", "z"), state_ranges=state_ranges)
    )
    robot.state, robot.model_seconds = np.zeros(3, np.float32), 1
    robot.plan = lambda state: straight_on(state[:2])
    robot.tick(delay=HZ)
    robot.state = robot.state + noise
    assert robot.run(HZ)[-1] is not None


def test_velocities_that_differ_from_chunk_to_chunk_are_no_jump():
    velocities = replace(
        DESCRIPTION, action_names=("vx", "vy"), action_ranges=Ranges((-1, -1), (1, 1))
    )
    robot, random = Robot(velocities), np.random.default_rng(0)
    robot.steers = False
    robot.plan = lambda _: np.tile(random.normal(0, 0.1, 2), (HORIZON, 1)).astype(np.float32)
    robot.run(1000, delay=5)
    assert robot.statistics.dropped_chunks == 0


def test_a_gripper_that_is_only_open_or_closed_may_switch_with_any_chunk():
    robot = Robot()
    robot.steers = False
    robot.plan = lambda state: straight_on(np.float32([state[0], 1 - state[1]]))
    robot.run(300, delay=5)
    assert robot.statistics.dropped_chunks == 0 and {y for _, y in robot.path} == {0, 1}


def test_metres_beside_degrees_keep_their_own_scale():
    ranges = Ranges((0, 0, 0), (0.4, 90, 100))
    mixed = replace(
        DESCRIPTION,
        state_dim=3,
        action_dim=3,
        state_names=(),
        state_ranges=ranges,
        action_ranges=ranges,
    )
    continuity, still = Continuity(mixed, HZ), np.zeros((HORIZON, 3), np.float32)
    moving = np.outer(np.arange(HORIZON), (0.02, 0, 0))
    assert continuity.jumps_at(5, moving, still, 30, was_steered=False)
    assert continuity.has_moved(still[0], moving[5])


@pytest.mark.parametrize(
    ("hz", "horizon", "round_trip", "seconds"),
    [(50, 50, 0.001, 0.5), (10, 4, 0.01, 0.1), (50, 50, 0.3, 0.2), (50, 50, 2, 0.125 / 0.9)],
)
def test_the_declared_deadline_leaves_time_for_the_link(hz, horizon, round_trip, seconds):
    declared = Options(hz=hz).usual_deadline(replace(DESCRIPTION, horizon=horizon), round_trip)
    assert declared == pytest.approx(seconds)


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
def test_a_chunk_may_not_spring_back_where_steering_ends_but_its_own_steps_are_free(row, is_taken):
    robot = Robot()
    robot.run(10)
    snap = np.outer(np.arange(HORIZON) >= row, (0, 0.1)).astype(np.float32)
    robot.plan = lambda state: straight_on(state) + snap
    ticket = robot.run_until_it_asks(1)
    robot.run(3)
    assert (ticket in robot.taken) == is_taken


def test_stop_and_wait_runs_n_steps_of_each_chunk():
    robot = Robot(replan_after=4, stop_and_wait=True)
    moved = [action is not None for action in robot.run(12, delay=2)]
    assert moved == [False, False, True, True, True, True] * 2
    assert robot.tickets[1].deadline is None and robot.statistics.starved_ticks == 0
