"""Failover's decisions, on a made-up clock."""

import dataclasses
import random

import pytest

from pi0_client.commands.relay import Faults
from pi0_client.control.options import Options
from pi0_client.link.failover import Failover, Requirements, Verdict
from tests.client.control.robot import DESCRIPTION

OPTIONS, HEARTBEAT = Options(hz=50), 0.04


def joined(answered=5):
    """On replica "a", after some quick requests. It is then 10 s."""
    failover = Failover(OPTIONS, random.Random(0))
    failover.end_search(failover.search_to_start(0), 0)
    failover.on_moved("a", DESCRIPTION, 0)
    for second in range(answered):
        failover.silence.start(second)
        failover.silence.end(second + HEARTBEAT)
        failover.on_chunk(0, "a", robots=1)
    return failover


def test_a_frozen_replica_on_a_clean_link_is_left_after_three_heartbeats():
    (failover := joined()).silence.start(10)
    assert failover.search_to_start(10.11) is None
    assert failover.next_decision_at(10) == pytest.approx(10.12)
    search = failover.search_to_start(10.121)
    assert not search.try_here and failover.verdict(search, DESCRIPTION, 10.13) is Verdict.MOVE
    assert failover.end_search(search, 10.13) and failover.search_to_start(11.13).try_here


def test_a_replica_that_speaks_again_keeps_its_robot():
    (failover := joined()).silence.start(10)
    search = failover.search_to_start(10.13)
    failover.silence.hear(10.2)
    assert failover.verdict(search, DESCRIPTION, 10.21) is Verdict.STAY


def test_a_first_upload_may_take_long():
    (failover := joined(answered=0)).silence.start(10)
    assert failover.search_to_start(12) is None and failover.search_to_start(13.1)


def test_one_stall_does_not_slow_the_next_failover():
    (failover := joined()).silence.start(8)
    failover.silence.end(9)
    failover.silence.start(10)
    assert failover.search_to_start(10.121)


@pytest.mark.parametrize("upload", [0, 0.6])
def test_jitter_and_uploads_move_a_robot_less_than_once_in_ten_minutes(upload):
    failover, faults, chance = joined(answered=0), Faults(jitter=(0.005, 0.15)), random.Random(1)
    round_trip = lambda: faults.one_way(chance, True) + faults.one_way(chance, False)  # noqa: E731
    moves = 0
    for now in range(10, 2 * 3600):  # an hour's requests
        failover.silence.start(now)
        heard_at = now + chance.uniform(0, upload) + round_trip() + HEARTBEAT
        silent_at = failover.silence.too_long_at
        if silent_at < heard_at and (search := failover.search_to_start(silent_at)):
            found_at = silent_at + round_trip() + round_trip()  # to describe, and to join
            moves += found_at < heard_at
            failover.end_search(search, min(found_at, heard_at))
        failover.silence.end(heard_at)
        failover.on_chunk(0, "a", robots=1)
    assert moves < 6


def test_a_draining_replica_is_left_once_its_chunk_has_come():
    (failover := joined()).silence.start(10)
    failover.on_draining()
    search = failover.search_to_start(10.01)
    assert failover.verdict(search, DESCRIPTION, 10.02) is Verdict.WAIT
    failover.silence.end(10.05)
    assert failover.verdict(search, DESCRIPTION, 10.05) is Verdict.MOVE


def test_an_urgent_search_replaces_one_for_balance():
    (failover := joined()).on_chunk(0, "a", robots=5)
    for_balance = failover.search_to_start(10)
    assert for_balance.fewer_robots_than == 4 and failover.search_to_start(10) is None
    failover.on_broken()
    urgent = failover.search_to_start(10)
    assert failover.verdict(for_balance, DESCRIPTION, 10) is Verdict.STAY
    assert failover.verdict(urgent, DESCRIPTION, 10) is Verdict.MOVE


def test_a_checkpoint_is_kept_from_an_episodes_first_chunk_to_its_end():
    failover, other = joined(answered=0), dataclasses.replace(DESCRIPTION, fingerprint="b")
    failover.on_draining()
    search = failover.search_to_start(10)
    assert failover.verdict(search, other, 10) is Verdict.MOVE
    failover.on_chunk(0, "a", robots=1)
    assert failover.verdict(search, other, 10) is Verdict.STAY
    failover.start_episode(1)
    failover.on_chunk(0, "a", robots=1)
    assert failover.verdict(search, other, 10) is Verdict.MOVE


@pytest.mark.parametrize(
    ("change", "unmet"),
    [
        ({"control_hz": 50.0}, None),
        ({"state_names": ()}, None),
        ({"control_hz": 30.0}, "trained at 30 Hz"),
        ({"state_names": ("y", "x")}, "state_names"),
        ({"horizon": 40}, "horizon"),
    ],
)
def test_what_a_replica_may_change(change, unmet):
    found = Requirements(OPTIONS, DESCRIPTION).unmet_by(dataclasses.replace(DESCRIPTION, **change))
    assert found is None if unmet is None else unmet in found
