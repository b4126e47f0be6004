"""Scheduling, on a made-up clock."""

import heapq
import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pi0_server.batching.capacity import Needs
from pi0_server.batching.scheduler import PATIENCE, Job, Scheduler
from testkit.modelled import MODELS, WaitingEngine
from testkit.simulated_fleet import RATE, Eager, Robot, needs_of, simulate

H100, SERIAL, SLOW = (WaitingEngine(MODELS[name]) for name in ("h100", "serial", "slow"))


def job(robot, deadline=math.inf, arrived=0.0, engine=H100):
    return Job(robot, None, engine, 3, 20, arrived, deadline)


def next_batch(*deadlines, beside=None):
    scheduler = Scheduler()
    if beside:
        scheduler.admission.admit("robot", beside, 0.0)
    for robot, deadline in enumerate(deadlines):
        scheduler.add(job(robot, deadline))
    return [job.robot for job in scheduler.take(0.0)]


def test_the_batch_follows_deadlines_and_measured_costs():
    assert next_batch(9.0) == [0]
    assert next_batch(0.5, 0.3, 0.4) == [1, 2, 0]
    assert next_batch(0.5, 0.06, 0.4) == [1]  # with company it would take 65 ms
    assert next_batch(*[0.5] * 5) == [0, 1, 2, 3]  # 92 + 52 ms is less than a padded 147
    assert len(next_batch(*[0.0] * 16)) == 8  # all are late, so throughput is what helps
    assert next_batch(math.inf, 0.5) == [1, 0]
    assert len(next_batch(*[math.inf] * 8, beside=Needs(H100, 1, 0.3, 3, 20))) == 4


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
    scheduler, newest, added, ended = Scheduler(), {}, [], []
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
    scheduler, now = Scheduler(), 0.0
    while True:
        scheduler.add(job("patient", arrived=now))  # it keeps superseding itself, too
        for robot in range(8):
            scheduler.add(job(robot, now, now))
        batch = scheduler.take(now)
        if "patient" in {job.robot for job in batch}:
            break
        now += scheduler.seconds_for(batch)
        assert now < 2 * PATIENCE


@pytest.mark.parametrize("policies", [1, 2, 4])
@pytest.mark.parametrize("seed", range(20))
def test_admitted_robots_meet_their_deadlines(seed, policies):
    draw = random.Random(seed)
    engines = [H100, WaitingEngine(MODELS["h100"]), SERIAL, WaitingEngine({1: 0.11, 4: 0.16})]
    paces = (2, 0.5), (3, 0.65), (1.2, 0.8)
    kinds = [Needs(engine, *pace, 3, 20) for engine in engines[:policies] for pace in paces]
    scheduler, now, fleet = Scheduler(), 0.0, []
    for needs in (draw.choice(kinds) for _ in range(60)):
        if scheduler.admission.admit(len(fleet), needs, now):
            fleet.append(needs)
    spread = draw.choice([0, 0.5])
    asks = sorted((draw.uniform(0, spread), robot) for robot in range(len(fleet)))
    while now < 20:
        now = now if len(scheduler) else max(now, asks[0][0])
        while asks and asks[0][0] <= now:
            at, robot = heapq.heappop(asks)
            assert scheduler.admission.claim(robot, at)
            scheduler.add(job(robot, at + fleet[robot].deadline, at, fleet[robot].engine))
        batch = scheduler.take(now)
        assert len({job.engine for job in batch}) == 1
        now += scheduler.seconds_for(batch)
        for done in batch:
            assert now <= done.deadline
            heapq.heappush(asks, (max(now, done.arrived + 1 / fleet[done.robot].rate), done.robot))


# The engine, how many robots there are, and how many of which other client.
CARELESS = {
    "a PolicyClient, on a slow engine": (SLOW, 1, 1, {}),
    "streams with a deadline of 0": (H100, 24, 16, {"deadline_seconds": 0}),
    "the same, with no batches": (SERIAL, 8, 16, {"deadline_seconds": 0}),
    "robots far past their rate": (H100, 12, 12, {"deadline_seconds": 0, "joins": True}),
    "one such robot, on a full server": (H100, 23, 1, {"deadline_seconds": 0, "joins": True}),
}


@pytest.mark.parametrize("spread", [0, 0.5])
@pytest.mark.parametrize("load", CARELESS)
def test_careless_clients_starve_no_robot(load, spread):
    engine, robots, count, kind = CARELESS[load]
    others = [Eager(engine, **kind) for _ in range(count)]
    outcome = simulate([Robot(engine) for _ in range(robots)] + others, 30, spread=spread)
    assert outcome.starved_share < 0.001
    for client in others:
        if client.joins:  # it still gets its rate, and is never turned away
            assert outcome.chunks[client] >= 29 * RATE and not outcome.busy[client]
        else:
            assert outcome.chunks[client] + outcome.busy[client] >= 3


def test_without_its_reservation_the_same_robot_starves():
    robot = Robot(SLOW, joins=False)
    assert simulate([robot, Eager(SLOW)], 30).starved_share > 0.1


def test_robots_that_sometimes_ask_early_do_not_starve_beside_careless_clients():
    fleet = [Robot(H100, early=0.05) for _ in range(24)] + [Eager(H100, 0) for _ in range(16)]
    assert simulate(fleet).starved_share < 0.001


def test_the_slack_is_used_and_shared():
    patient, others = Eager(H100), [Eager(H100, 0) for _ in range(16)]
    outcome = simulate([Robot(H100) for _ in range(12)] + [patient, *others], 30)
    assert outcome.chunks.total() > 0.9 * 30 * 8 / H100.cost(8)
    assert outcome.chunks[patient] >= 15 and not outcome.busy


@pytest.mark.parametrize("engine", [H100, WaitingEngine({1: 5.0})])
def test_clients_alone_get_the_whole_engine_and_are_never_turned_away(engine):
    outcome, size = simulate([Eager(engine) for _ in range(16)], 100), engine.max_batch
    assert outcome.chunks.total() > 0.99 * 100 * size / engine.cost(size) and not outcome.busy


def test_past_its_burst_a_request_waits_only_until_the_rate_allows_it():
    scheduler, engine, now, started = Scheduler(), WaitingEngine({1: 0.2}), 0.0, []
    assert scheduler.admission.admit("eager", Needs(engine, 1, 1, 3, 20), now)
    assert scheduler.admission.admit(
        "idle", Needs(engine, 0.1, 0.45, 3, 20), now
    )  # leaves no slack
    while len(started) < 5:
        scheduler.add(job("eager", now, now, engine))
        while not scheduler.take(now):
            assert not scheduler.turn_away(now)
            now = scheduler.next_chance(now)
        started.append(now)
        now += 0.2
    assert started[:3] == pytest.approx([0, 0.2, 0.4])
    assert 0.8 < started[3] <= 1 and 1.8 < started[4] <= 2


@pytest.mark.parametrize("spread", [0, 0.5])
def test_one_policys_clients_starve_no_robot_of_another(spread):
    quick, heavy = WaitingEngine(MODELS["h100"]), WaitingEngine({1: 0.12, 8: 0.3})
    robots = [Robot(engine) for engine in (H100, quick) for _ in range(4)]
    others = [Eager(heavy, 0) for _ in range(16)]
    outcome = simulate(robots + others, 30, spread=spread)
    assert outcome.starved_share == 0
    assert all(outcome.chunks[client] + outcome.busy[client] >= 3 for client in others)


def test_a_policy_too_slow_for_the_slack_is_told_so_and_holds_up_no_other():
    too_slow, quick = Eager(WaitingEngine({1: 2.0}), 0), Eager(H100)
    outcome = simulate([Robot(H100), too_slow, quick], 30)
    assert outcome.busy[too_slow] >= 10 and outcome.chunks[quick] > 200
    assert outcome.starved_share == 0


def test_the_slack_for_other_work_counts_the_requests_that_wait():
    scheduler, robot = Scheduler(), Robot(H100)
    assert scheduler.slack_seconds(0) == math.inf
    scheduler.admission.admit(robot, needs_of(robot), 0)
    assert scheduler.slack_seconds(0) == pytest.approx(0.425 - 0.052)  # it may ask at once
    scheduler.admission.claim(robot, 0)
    scheduler.add(job(robot, 0.2))
    assert scheduler.slack_seconds(0.1) == pytest.approx(0.16 - 0.1 - 0.052)
    scheduler.take(0.1)
    assert scheduler.slack_seconds(0.2) == pytest.approx(0.925 - 0.2 - 0.052)


def test_a_request_whose_frames_are_still_being_read_leaves_no_slack():
    scheduler = Scheduler()
    scheduler.admission.admit("robot", Needs(SLOW, 2, 0.5, 3, 20), 0.0)
    scheduler.add(job("other", engine=SLOW))
    scheduler.admission.claim("robot", 0.5)
    assert not scheduler.take(0.505) and scheduler.slack_seconds(0.505) < 0.1
    scheduler.add(job("robot", deadline=1.0, arrived=0.51, engine=SLOW))
    assert [job.robot for job in scheduler.take(0.51)] == ["robot"]
