import random

import pytest

from pi0_ros.published import Published


def test_the_target_follows_the_time_and_stays_at_the_last_point():
    published = Published(["x"], ["a", "b", "c"], at=5, hz=10)
    assert [published.target(now) for now in (4, 5.05, 5.15, 5.25, 9)] == [*"aabcc"]
    assert [published.is_overdue(now) for now in (5.1, 5.29, 5.31)] == [False, False, True]


@pytest.mark.parametrize("seed", range(20))
def test_however_the_ticks_jitter_the_robot_is_never_sent_back(seed):
    """Action n is the position n, so the robot is somewhere between two of them."""
    chance, now = random.Random(seed), 0.0
    published = Published(["x"], list(range(8)), now, hz=1)
    for tick in range(1, 200):
        now += chance.choice([0.3, 0.9, 1.0, 1.1, 2.1, 2.9])
        if published.is_overdue(now):
            now = published.at + 1
        position = published.actions[0] - 1 + now - published.at
        passed = published.to_skip(now)
        published = Published(["x"], list(range(tick + passed, tick + 8)), now, 1, passed)
        assert passed <= 2 and published.actions[0] >= position - 1e-9
