"""When a slice may run, on a made-up clock."""

import pytest

from pi0_server.batching.slices import PATIENCE, Slice
from testkit.modelled import MODELS, WaitingEngine
from testkit.simulated_fleet import Robot, simulate


def test_one_that_never_fits_settles_for_the_most_slack_that_it_has_seen():
    waiting = Slice(print, seconds=0.2, arrived=0)

    def may_run(slack, patiences):
        return waiting.may_run(slack, patiences * PATIENCE * waiting.seconds)

    assert not may_run(0.15, 0) and not may_run(0.05, 1.5)
    assert may_run(0.14, 1.5) and may_run(-1, 3)


@pytest.mark.parametrize("spread", [0, 0.5])
@pytest.mark.parametrize(("robots", "seconds", "fewest"), [(24, 0.02, 30), (18, 0.2, 20)])
def test_a_load_goes_on_beside_a_busy_fleet_and_starves_none(robots, seconds, fewest, spread):
    engine = WaitingEngine(MODELS["h100"])
    fleet = [Robot(engine) for _ in range(robots)]
    outcome = simulate(fleet, 30, spread=spread, slice_seconds=seconds)
    assert outcome.starved_share == 0 and outcome.slices >= fewest
