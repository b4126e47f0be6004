"""When a slice may run, on a made-up clock."""

import pytest

from testkit.modelled import MODELS, WaitingEngine
from testkit.simulated_fleet import Robot, simulate


@pytest.mark.parametrize("spread", [0, 0.5])
@pytest.mark.parametrize(
    ("robots", "seconds", "fewest"), [(24, 0.02, 30), (18, 0.2, 20), (24, 0.45, 0)]
)
def test_a_load_takes_only_the_gaps_that_a_busy_fleet_leaves(robots, seconds, fewest, spread):
    engine = WaitingEngine(MODELS["h100"])
    fleet = [Robot(engine) for _ in range(robots)]
    outcome = simulate(fleet, 30, spread=spread, slice_seconds=seconds)
    assert outcome.starved_share == 0 and outcome.slices >= fewest
