"""Admission, on a made-up clock."""

import pytest

from pi0_server.batching.admission import UNUSED_SECONDS, Admission, Needs
from testkit.modelled import MODELS, WaitingEngine

STANDARD = Needs(2, 0.5, 3, 20)
LARGE = Needs(15, 0.5, 3, 20)  # only one fits


def admission_for(seconds=MODELS["h100"]):
    engine = WaitingEngine(seconds)
    return Admission(engine.cost, engine.max_batch)


def admitted(needs, seconds=MODELS["h100"]):
    admission = admission_for(seconds)
    return [need for robot, need in enumerate(needs) if admission.admit(robot, need, 0)]


def test_admission_counts():
    standard = [STANDARD] * 40
    assert len(admitted(standard)) == 24
    assert len(admitted(standard, MODELS["serial"])) == 8
    assert len(admitted([Needs(10, 0.9, 3, 20)] * 40)) == 2  # three would need 10 x 92 ms a second
    assert len(admitted([Needs(1, 0.15, 3, 20), *standard])) == 3  # the first cannot wait out a 4
    assert len(admitted(standard, {1: 7.0})) == 1  # a lone robot harms nobody


@pytest.mark.parametrize("impossible", [Needs(2, 0.001, 3, 20), Needs(1e9, 0.5, 3, 20)])
def test_a_robot_that_is_late_even_alone_keeps_no_other_out(impossible):
    admission = admission_for()
    assert admission.admit("first", impossible, 0) and not admission.holds_time_back
    assert admission.occupancy(STANDARD, 1024, 0) == (0, 24)
    assert sum(admission.admit(robot, STANDARD, 0) for robot in range(40)) == 24
    assert not admission.claim("first", 0)


def test_a_robot_is_not_locked_out_by_its_own_dead_streams():
    fleet = [Needs(19, 0.5, 3, 20, robot_id) for robot_id in ("a", "b", "a", "", "a")]
    assert [needs.robot_id for needs in admitted(fleet)] == ["a", "a", "a"]


def test_streams_that_share_an_id_get_no_more_places_than_there_are():
    admission, twin = admission_for(), Needs(2, 0.5, 3, 20, "same")
    joined = [stream for stream in range(100) if admission.admit(stream, twin, 0)]
    assert len(joined) == 27 and sum(admission.claim(stream, 1) for stream in joined) == 24


def test_joining_again_does_not_refill_the_burst():
    admission, needs = admission_for(), Needs(2, 0.5, 3, 20, "same")
    admission.admit("old", needs, 0)
    for _ in range(3):
        admission.spend("old", 0)
    assert admission.admit("new", needs, 0) and admission.reserved_from("new") > 0


def test_leaving_makes_room():
    admission = admission_for()
    assert admission.admit("a", LARGE, 0) and not admission.admit("b", LARGE, 0)
    admission.leave("a")
    assert not admission.holds_time_back and admission.admit("b", LARGE, 0)


def test_an_unused_reservation_expires_and_is_taken_again_while_it_fits():
    admission, later = admission_for(), UNUSED_SECONDS + 1
    assert admission.admit("idle", LARGE, 0)
    assert admission.occupancy(LARGE, 1024, later) == (0, 1)
    assert admission.claim("idle", later) and admission.claim("idle", later + 9)
    assert not admission.admit("other", LARGE, 2 * later)
    assert admission.admit("other", LARGE, 3 * later) and not admission.claim("idle", 3 * later)


def test_a_robot_that_sends_more_cameras_than_it_declared_must_fit_anew():
    admission = Admission(lambda size, cameras, tokens: 0.1 * cameras, 1)
    assert all(admission.admit(robot, Needs(2, 0.5, 1, 20), 0) for robot in "ab")
    admission.observe("b", 3, 20)
    assert admission.claim("a", 0) and not admission.claim("b", 0)
