import pytest

from pi0_client.control.pace import Pace


@pytest.mark.parametrize(
    ("hz", "acted", "warnings"), [(47, True, 0), (10, True, 1), (200, True, 1), (3, False, 1)]
)
def test_a_rate_far_from_the_declared_one_is_logged_once(caplog, hz, acted, warnings):
    pace = Pace(50)
    for tick in range(10 * hz):
        pace.record(tick / hz, acted)
    assert pace.hz == pytest.approx(hz)
    assert caplog.text.count(f"called at {hz} Hz, but hz is 50") == len(caplog.records) == warnings


def test_spinning_with_no_action_and_a_pause_are_not_the_rate(caplog):
    pace = Pace(50)
    for tick in range(3000):
        pace.record(tick / 1000, acted=False)
    for tick in range(300):
        pace.record(3 + tick / 50 + 60 * (tick > 150), acted=True)
    assert pace.hz == pytest.approx(50) and not caplog.records
