"""Scheduling and admission, on a made-up clock."""

import heapq
import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pi0_server.batching.admission import Admission, Needs
from pi0_server.batching.scheduler import PATIENCE, Job, Scheduler
from testkit.modelled import MODELS, WaitingEngine

cost = WaitingEngine(MODELS["h100"]).cost


def job(robot, deadline=math.inf, arrived=0.0):
    return Job(robot, None, 3, 20, arrived, deadline)


def next_batch(*deadlines, **options):
    scheduler = Scheduler(cost, 8)
    for robot, deadline in enumerate(deadlines):
        scheduler.add(job(robot, deadline))
    return [job.robot for job in scheduler.take(0.0, **options)]


def test_the_batch_follows_deadlines_and_measured_costs():
    assert next_batch(9.0) == [0]
    assert next_batch(0.5, 0.3, 0.4) == [1, 2, 0]
    assert next_batch(0.5, 0.06, 0.4) == [1]  # with company it would take 65 ms
    assert next_batch(*[0.5] * 5) == [0, 1, 2, 3]  # 92 + 52 ms is less than a padded 147
    assert len(next_batch(*[0.0] * 16)) == 8  # all are late, so throughput is what helps
    assert next_batch(math.inf, 0.5) == [1, 0]
    assert len(next_batch(*[math.inf] * 8, longest_unhurried=0.1)) == 4


@given(
    st.lists(
        st.tuples(
            st.sampled_from(["add", "add", "take", "remove"]),
            st.integers(0, 11),
            st.floats(0, 1) | st.just(math.inf),
        ),
        max_size=80,
    )
)
def test_each_job_ends_exactly_once_and_only_a_robots_newest_runs(script):
    scheduler, newest, added, ended = Scheduler(cost, 8), {}, [], []
    for moment, (action, robot, wait) in enumerate([*script, *[("take", 0, 0)] * 12]):
        now = moment * 0.02
        if action == "add":
            added.append(job(robot, now + wait, now))
            newest[robot] = added[-1]
            ended.append(scheduler.add(added[-1]))
        elif action == "remove":
            ended.append(scheduler.remove(robot))
        else:
            waiting, batch = len(scheduler), scheduler.take(now)
            assert bool(batch) == bool(waiting) and len(batch) <= 8
            assert all(job is newest[job.robot] for job in batch)
            ended += batch
    assert sorted(map(id, filter(None, ended))) == sorted(map(id, added))


def test_a_request_with_no_deadline_is_served_under_endless_urgent_ones():
    scheduler, now = Scheduler(cost, 8), 0.0
    while True:
        scheduler.add(job("patient", arrived=now))  # it keeps superseding itself, too
        for robot in range(8):
            scheduler.add(job(robot, now + 0.15, now))
        batch = scheduler.take(now)
        if "patient" in {job.robot for job in batch}:
            break
        now += scheduler.seconds_for(batch)
        assert now < 2 * PATIENCE


def admitted(needs, seconds=MODELS["h100"]):
    engine = WaitingEngine(seconds)
    admission = Admission(engine.cost, engine.max_batch)
    return [need for robot, need in enumerate(needs) if admission.admit(robot, need)]


def test_admission_counts():
    standard = [Needs(2, 0.5, 3, 20)] * 40
    assert len(admitted(standard)) == 24
    assert len(admitted(standard, MODELS["serial"])) == 8
    assert len(admitted([Needs(10, 0.9, 3, 20)] * 40)) == 2  # three would need 10 x 92 ms a second
    assert len(admitted([Needs(1, 0.15, 3, 20), *standard])) == 3  # the first cannot wait out a 4
    assert len(admitted(standard, {1: 7.0})) == 1  # a lone robot harms nobody


def test_a_robot_is_not_locked_out_by_its_own_dead_stream():
    fleet = [Needs(30, 0.5, 3, 20, robot_id) for robot_id in ("a", "b", "a", "")]
    assert [needs.robot_id for needs in admitted(fleet)] == ["a", "a"]


def test_leaving_makes_room():
    admission, needs = Admission(cost, 8), Needs(30, 0.5, 3, 20)
    assert admission.admit("a", needs) and not admission.admit("b", needs)
    admission.leave("a")
    assert admission.shortest_deadline == math.inf and admission.admit("b", needs)


@pytest.mark.parametrize("seed", range(20))
def test_admitted_robots_meet_their_deadlines(seed):
    draw = random.Random(seed)
    kinds = [Needs(2, 0.5, 3, 20), Needs(3, 0.65, 3, 20), Needs(1.2, 0.8, 3, 20)]
    fleet = admitted([draw.choice(kinds) for _ in range(60)])
    spread = draw.choice([0, 0.5])
    asks = sorted((draw.uniform(0, spread), robot) for robot in range(len(fleet)))
    scheduler, now = Scheduler(cost, 8), 0.0
    while now < 20:
        now = now if len(scheduler) else max(now, asks[0][0])
        while asks and asks[0][0] <= now:
            at, robot = heapq.heappop(asks)
            scheduler.add(job(robot, at + fleet[robot].deadline, at))
        batch = scheduler.take(now)
        now += scheduler.seconds_for(batch)
        for done in batch:
            assert now <= done.deadline
            heapq.heappush(asks, (max(now, done.arrived + 1 / fleet[done.robot].rate), done.robot))
