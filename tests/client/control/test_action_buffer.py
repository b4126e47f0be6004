"""The action buffer on a made-up clock. Each action is (the request's number, its step number)."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pi0_client.control.action_buffer import ActionBuffer

HZ, HORIZON = 50, 50


class Robot:
    def __init__(self, replan_after=25, stop_and_wait=False):
        self.buffer = ActionBuffer(HZ, HORIZON, replan_after, stop_and_wait)
        self.tick_count = 0
        self.tickets, self.executed, self.in_flight = [], [], []
        self.starved = 0

    def tick(self, delay):
        """A request that is issued on this tick is answered `delay` ticks later, or never."""
        self.tick_count += 1
        now = self.tick_count / HZ
        self.buffer.begin_tick(now)
        for reply in [reply for reply in self.in_flight if reply[0] <= self.tick_count]:
            self.in_flight.remove(reply)
            self.buffer.splice(*reply[1:], now)
        if self.buffer.is_due():
            self.tickets.append(ticket := self.buffer.issue(now))
            steps = len(self.executed) + np.arange(HORIZON)
            chunk = np.stack([np.full(HORIZON, len(self.tickets)), steps], axis=1)
            if delay is not None:
                self.in_flight.append((self.tick_count + delay, ticket, chunk))
        action = self.buffer.pop()
        if action is not None:
            self.executed.append(tuple(action))
        self.starved += action is None and self.buffer.in_motion
        return action

    def run(self, ticks, delay):
        return [self.tick(delay) for _ in range(ticks)]


@settings(max_examples=150)
@given(
    st.integers(1, HORIZON),
    st.booleans(),
    st.lists(
        st.tuples(
            st.integers(1, 60),
            st.none() | st.integers(1, 120),
            st.sampled_from(["nothing", "give up", "clear", "pause"]),
        ),
        max_size=20,
    ),
)
def test_no_step_runs_twice_or_out_of_order_whatever_happens_to_replies(replan, wait, script):
    robot, too_old = Robot(replan, wait), 0
    for ticks, delay, event in script:
        for action in robot.run(ticks, delay):
            assert action is None or action[0] > too_old
        if event == "give up" and robot.buffer.ticket:  # so its reply is overtaken by a newer one
            robot.buffer.forget(robot.buffer.ticket)
        if event == "pause":
            robot.tick_count += HZ
        if event == "clear":
            robot.buffer.clear()
        if event == "clear" or (event == "pause" and not wait):
            too_old = len(robot.tickets)
    assert [step for _, step in robot.executed] == list(range(len(robot.executed)))
    requests = [request for request, _ in robot.executed]
    assert requests == sorted(requests)


@pytest.mark.parametrize("delay", [1, 10, 23])
def test_it_replans_at_half_the_horizon_and_never_starves(delay):
    robot = Robot()
    robot.run(500, delay)
    assert robot.starved == 0
    assert set(np.diff([ticket.executed for ticket in robot.tickets[:-1]])) <= {24, 25}
    ticket = robot.tickets[-1]
    assert ticket.leftover[0, 1] == ticket.executed
    assert ticket.delay_steps in (delay, delay + 1)
    assert ticket.deadline - ticket.issued_at == pytest.approx(len(ticket.leftover) / HZ)


def test_a_slow_first_chunk_is_run_from_its_start_and_kept_out_of_the_estimate():
    robot = Robot()
    assert not any(action is not None for action in robot.run(300, delay=300))
    assert tuple(robot.tick(3)) == (1, 0)
    assert robot.buffer.delay_steps is None
    robot.run(40, delay=3)
    assert robot.tickets[1].executed == 25


def test_it_asks_earlier_when_chunks_are_slow_and_forgets_a_spike():
    robot = Robot(replan_after=45)
    robot.run(200, delay=15)
    starved_while_learning = robot.starved
    robot.run(500, delay=15)
    assert robot.starved == starved_while_learning <= 10
    robot.run(600, delay=2)
    assert robot.tickets[-1].executed - robot.tickets[-2].executed == 45


def test_a_server_slower_than_the_horizon_still_gives_whole_chunks():
    robot = Robot()
    robot.run(2000, delay=150)
    assert robot.tickets[-1].executed - robot.tickets[-2].executed == HORIZON


def test_one_slow_chunk_does_not_move_the_estimate():
    robot = Robot()
    robot.run(90, delay=3)
    robot.run(25, delay=45)
    robot.run(100, delay=3)
    assert robot.tickets[-1].delay_steps <= 4 and len(robot.tickets[-1].leftover) == 25


@pytest.mark.parametrize("history", [[(10, 3)], [(70, 3)], [(90, 3), (100, 150)]])
def test_a_chunk_that_was_held_up_for_seconds_is_dropped(history):
    robot = Robot()
    for ticks, delay in history:
        robot.run(ticks, delay)
    issued = len(robot.tickets)
    while len(robot.tickets) == issued:
        robot.tick(delay=200)
    held_up = len(robot.tickets)
    robot.run(300, delay=3)
    assert held_up not in {request for request, _ in robot.executed}
    assert robot.executed[-1][0] > held_up


def test_stop_and_wait_runs_n_steps_of_each_chunk():
    robot = Robot(replan_after=4, stop_and_wait=True)
    requests = [action if action is None else action[0] for action in robot.run(12, delay=2)]
    assert requests == [None, None, 1, 1, 1, 1, None, None, 2, 2, 2, 2]
    assert robot.tickets[1].deadline is None and robot.starved == 0


def test_a_slow_first_chunk_widens_what_the_second_must_continue():
    buffer = ActionBuffer(hz=50, horizon=50, replan_after=25, stop_and_wait=False)
    buffer.splice(buffer.issue(0), np.zeros((50, 1), np.float32), arrived_at=0.41)
    while not buffer.is_due():
        buffer.pop()
    assert (buffer.issue(1).delay_steps, buffer.delay_steps) == (21, None)
