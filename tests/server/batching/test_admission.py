"""Admission, on a made-up clock."""

from dataclasses import replace

import pytest

from pi0_server.batching.admission import UNUSED_SECONDS, Admission
from pi0_server.batching.capacity import Needs
from testkit.modelled import MODELS, WaitingEngine

H100, SERIAL = WaitingEngine(MODELS["h100"]), WaitingEngine(MODELS["serial"])
STANDARD = Needs(H100, 2, 0.5, 3, 20)
LARGE = Needs(H100, 15, 0.5, 3, 20)  # only one fits


def admitted(needs):
    admission = Admission()
    return [need for robot, need in enumerate(needs) if admission.admit(robot, need, 0)]


def test_admission_counts():
    standard = [STANDARD] * 40
    assert len(admitted(standard)) == 24
    assert len(admitted([replace(STANDARD, engine=SERIAL)] * 40)) == 8
    assert (
        len(admitted([Needs(H100, 10, 0.9, 3, 20)] * 40)) == 2
    )  # three would need 10 x 92 ms a second
    assert (
        len(admitted([Needs(H100, 1, 0.15, 3, 20), *standard])) == 3
    )  # the first cannot wait out a 4
    slow = replace(STANDARD, engine=WaitingEngine({1: 7.0}))
    assert len(admitted([slow] * 40)) == 1  # a lone robot harms nobody


@pytest.mark.parametrize("impossible", [Needs(H100, 2, 0.001, 3, 20), Needs(H100, 1e9, 0.5, 3, 20)])
def test_a_robot_that_is_late_even_alone_keeps_no_other_out(impossible):
    admission = Admission()
    assert admission.admit("first", impossible, 0) and not admission.holds_time_back
    assert admission.occupancy(STANDARD, 1024, 0) == (0, 24)
    assert sum(admission.admit(robot, STANDARD, 0) for robot in range(40)) == 24
    assert not admission.claim("first", 0)


def test_a_robot_is_not_locked_out_by_its_own_dead_streams():
    fleet = [Needs(H100, 19, 0.5, 3, 20, robot_id) for robot_id in ("a", "b", "a", "", "a")]
    assert [needs.robot_id for needs in admitted(fleet)] == ["a", "a", "a"]


def test_streams_that_share_an_id_get_no_more_places_than_there_are():
    admission, twin = Admission(), Needs(H100, 2, 0.5, 3, 20, "same")
    joined = [stream for stream in range(100) if admission.admit(stream, twin, 0)]
    assert len(joined) == 27 and sum(admission.claim(stream, 1) for stream in joined) == 24


def test_joining_again_does_not_refill_the_burst():
    admission, needs = Admission(), Needs(H100, 2, 0.5, 3, 20, "same")
    admission.admit("old", needs, 0)
    for _ in range(3):
        admission.spend("old", 0)
    assert admission.admit("new", needs, 0) and admission.reserved_from("new") > 0


def test_leaving_makes_room():
    admission = Admission()
    assert admission.admit("a", LARGE, 0) and not admission.admit("b", LARGE, 0)
    admission.leave("a")
    assert not admission.holds_time_back and admission.admit("b", LARGE, 0)


def test_an_unused_reservation_expires_and_is_taken_again_while_it_fits():
    admission, later = Admission(), UNUSED_SECONDS + 1
    assert admission.admit("idle", LARGE, 0)
    assert admission.occupancy(LARGE, 1024, later) == (0, 1)
    assert admission.claim("idle", later) and admission.claim("idle", later + 9)
    assert not admission.admit("other", LARGE, 2 * later)
    assert admission.admit("other", LARGE, 3 * later) and not admission.claim("idle", 3 * later)


def test_a_robot_that_sends_more_cameras_than_it_declared_must_fit_anew():
    admission = Admission()
    engine = WaitingEngine({1: 0.0})
    engine.cost = lambda size, cameras, tokens: 0.1 * cameras
    assert all(admission.admit(robot, Needs(engine, 2, 0.5, 1, 20), 0) for robot in "ab")
    admission.observe("b", 3, 20)
    assert admission.claim("a", 0) and not admission.claim("b", 0)


def test_policies_share_the_device_but_no_batch():
    twin = replace(STANDARD, engine=WaitingEngine(MODELS["h100"]))
    assert len(admitted([STANDARD, twin] * 20)) == 18  # twice 199 ms, and 40 for a missed turn
    assert len(admitted([STANDARD] * 24 + [twin])) == 24
    alone = [replace(STANDARD, engine=WaitingEngine(MODELS["h100"])) for _ in range(20)]
    assert len(admitted(alone[:4] * 10)) == 16
    assert len(admitted(alone)) == 8


def test_a_robot_keeps_its_place_if_a_slower_checkpoint_does_not_fit():
    admission, fleet = Admission(), [replace(STANDARD, robot_id=str(n)) for n in range(12)]
    assert all(admission.admit(needs.robot_id, needs, 0) for needs in fleet)
    slower = WaitingEngine({1: 0.15})
    moved = [admission.admit(("new", n), replace(n, engine=slower), 0) for n in fleet]
    assert moved == [True] + [False] * 11
    assert all(admission.claim(needs.robot_id, 0) for needs in fleet[1:])
