import pytest

from pi0_client.control.pace import Pace


@pytest.mark.parametrize(
    ("hz", "has_actions", "warnings"), [(47, True, 0), (10, True, 1), (200, True, 1), (3, False, 1)]
)
def test_a_rate_far_from_the_declared_one_is_logged_once(caplog, hz, has_actions, warnings):
    pace = Pace(50)
    for tick in range(10 * hz):
        pace.record_tick(tick / hz, has_actions)
    assert pace.hz == pytest.approx(hz)
    assert caplog.text.count(f"called at {hz} Hz, but hz is 50") == len(caplog.records) == warnings


def test_spinning_with_no_action_and_a_pause_are_not_the_rate(caplog):
    pace = Pace(50)
    for tick in range(3000):
        pace.record_tick(tick / 1000, has_actions=False)
    for tick in range(300):
        pace.record_tick(3 + tick / 50 + 60 * (tick > 150), has_actions=True)
    assert pace.hz == pytest.approx(50) and not caplog.records
