from pi0_ros.published import Published


def test_the_target_follows_the_time_and_stays_at_the_last_point():
    published = Published(["x"], ["a", "b", "c"], at=5, hz=10)
    assert [published.target(now) for now in (4, 5.05, 5.15, 5.25, 9)] == [*"aabcc"]
    assert [published.is_overdue(now) for now in (5.1, 5.29, 5.31)] == [False, False, True]
