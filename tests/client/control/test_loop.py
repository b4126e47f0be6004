"""Careless loops, faulty sensors and guards, on a made-up clock."""

import dataclasses

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pi0_client import InvalidObservation, Ranges, UnsafeAction
from pi0_client.control.sensors import on_monotonic_clock
from tests.client.control.robot import DESCRIPTION, HZ, STEP, Robot, straight_on


def count(actions):
    return sum(action is not None for action in actions)


def test_a_loop_that_catches_up_after_a_stall_gets_no_burst():
    robot = Robot()
    robot.run(10)
    assert count([robot.tick(after=0.2), *robot.run(10, after=1e-5)]) == 2
    assert "faster than hz=50" in robot.statistics.problem
    assert count(robot.run(50)) == 50 and robot.statistics.starved_ticks == 0


def test_a_loop_with_no_sleep_gets_hz_actions_a_second():
    assert count(Robot().run(4000, after=1 / 2000)) == pytest.approx(2 * HZ, abs=3)


@given(st.lists(st.floats(0, 1.4), min_size=100, max_size=100), st.sampled_from([0.99, 1, 1.05]))
def test_ordinary_jitter_loses_no_tick(lateness, period):
    robot = Robot()
    robot.run(3)
    moments = np.maximum.accumulate(robot.now + (period * np.arange(1, 101) + lateness) / HZ)
    assert count(robot.tick(after=moment - robot.now) for moment in moments) == 100


def test_a_slow_loop_keeps_moving_on_fresh_chunks_and_stops_without_them():
    robot = Robot()
    robot.run(2, after=0.1)
    for _ in range(100):
        assert robot.tick(after=0.1) is not None
        assert robot.now - robot.taken[-1].issued_at < 0.75  # half a second, and two ticks
    assert count(robot.run(50, delay=None, after=0.1)) < 12
    assert "too slowly" in robot.statistics.problem


def test_a_prompt_that_changes_on_every_tick_is_named():
    robot = Robot()
    assert not count(robot.tick(prompt=f"step {i}") for i in range(20))
    assert "the prompt changed" in robot.statistics.problem


def live_camera(robot):
    robot.camera = lambda: np.full((40, 2, 3), robot.now, np.float32)


def freeze(robot):
    frame = robot.camera()
    robot.camera = lambda: frame


def test_a_frozen_camera_is_refused_until_it_thaws():
    live_camera(robot := Robot())
    robot.run(40)
    freeze(robot)
    with pytest.raises(InvalidObservation, match=r"\['top'\] have frozen"):
        robot.run(51)
    robot.loop.reset(robot.now)
    with pytest.raises(InvalidObservation, match="frozen"):
        robot.tick()
    live_camera(robot)
    assert robot.run(3)[-1] is not None


@pytest.mark.parametrize(
    "why", ["never changed", "swapped", "arm is still", "slow", "one pixel", "allowed"]
)
def test_a_camera_that_repeats_itself_for_a_good_reason_is_not(why):
    robot = Robot(allow_frozen_cameras=why == "allowed", replan_after=5)
    if why == "arm is still":
        robot.plan = lambda state: np.tile(state, (50, 1))
    if why not in ("never changed", "swapped"):
        live_camera(robot)
    robot.run(40)
    if why == "swapped":
        robot.loop.reset(robot.now)
        live_camera(robot)
    if why == "slow":
        robot.camera = lambda: np.full((2, 2, 3), int(robot.now * 3))
    elif why == "one pixel":
        robot.camera = lambda: np.pad([[[robot.now] * 3]], ((1, 38), (0, 1), (0, 0)))
    else:
        freeze(robot)
    assert robot.run(200)[-1] is not None


def test_stamps_refuse_old_readings_and_wait_out_those_from_before_a_reset():
    robot = Robot()
    with pytest.raises(InvalidObservation, match=r"'state' is too old: it was read 2.02 s ago"):
        robot.tick(stamps={"top": 0, "state": -2})
    with pytest.raises(InvalidObservation, match="in the future"):
        robot.tick(stamps={"top": 1e3})
    with pytest.raises(InvalidObservation, match=r"'wrist'.*\['top', 'state'\]"):
        robot.tick(stamps={"wrist": 0})
    robot.loop.reset(robot.now)
    before = {"top": robot.now - 0.01}
    assert not count(robot.run(10, stamps=before)) and not robot.requests
    assert "before reset()" in robot.statistics.problem
    with pytest.raises(InvalidObservation, match=r"before reset\(\)"):
        robot.run(HZ, stamps=before)
    assert count(robot.tick(stamps={"top": robot.now}) for _ in range(3)) == 2


def test_stamps_may_be_on_either_clock():
    assert on_monotonic_clock({"a": 99, "b": 1.8e9 - 2}, 100, 1.8e9) == {"a": 99, "b": 98}
    with pytest.raises(InvalidObservation, match="times in seconds"):
        on_monotonic_clock({"a": np.nan}, 100, 1.8e9)


def test_a_limit_holds_the_robot_and_raises():
    robot = Robot(limits=([-1, -1], [0.305, 1]))
    with pytest.raises(
        UnsafeAction, match=r"x would go to 0.31, outside its limits of -1 to 0.305"
    ):
        robot.run(50)
    np.testing.assert_allclose(robot.path, straight_on(np.zeros(2))[:30], atol=1e-6)
    assert robot.statistics.buffered == 0 and robot.tick() is None


def test_max_step_bounds_steps_inside_a_chunk():
    robot = Robot(max_step=2 * STEP)
    robot.plan = lambda state: straight_on(state) + np.outer(np.arange(50) >= 5, (0, 0.5))
    with pytest.raises(UnsafeAction, match=r"y would step from 0 to 0.5.*0.02"):
        robot.run(10)
    assert len(robot.path) == 5


@pytest.mark.parametrize(
    ("changes", "is_position"),
    [
        ({}, True),
        ({"state_names": ()}, True),
        ({"state_names": (), "action_ranges": Ranges((-1, -1), (1, 1))}, False),
    ],
)
def test_max_step_measures_a_first_position_from_the_state(changes, is_position):
    robot = Robot(dataclasses.replace(DESCRIPTION, **changes), max_step=2 * STEP)
    robot.run(10)
    robot.loop.reset(robot.now)
    robot.state = np.float32([0.7, 0.7])
    assert count(robot.run(5)) == 4
    robot.loop.reset(robot.now)
    robot.plan = lambda state: straight_on(state - 0.5)
    if is_position:
        with pytest.raises(UnsafeAction, match="would step"):
            robot.run(5)
    else:
        assert count(robot.run(5)) == 4


@pytest.mark.parametrize(
    "options", [{"limits": (1, 0)}, {"limits": [0, 1, 2]}, {"max_step": np.nan}, {"max_step": -1}]
)
def test_guards_that_could_not_work_are_refused_at_once(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Robot(**options)


def test_guards_of_the_wrong_length_are_refused():
    with pytest.raises(UnsafeAction, match="each of the 2 in an action, not 3"):
        Robot(max_step=[1, 1, 1]).run(3)


def test_a_prompt_that_changes_on_every_tick_is_logged_once(caplog):
    robot = Robot()
    robot.run(600)
    assert not caplog.text
    assert count(robot.tick(prompt=f"step {tick}") for tick in range(60)) == 0
    assert caplog.text.count("the latest cause: the prompt changed") == 1


def test_a_robot_says_how_slow_its_server_is():
    robot = Robot()
    robot.model_seconds = 3
    robot.run(600, delay=3 * HZ)
    assert "a chunk takes 3 s to come, and has only 1 s of actions" in robot.statistics.problem
