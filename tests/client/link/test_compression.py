import pytest

from pi0_client.link.compression import Compression

PHOTOS = {None: 450_000, 90: 45_000}
NOISE = {None: 450_000, 90: 135_000, 75: 90_000, 50: 60_000}


def qualities(megabits, sizes=PHOTOS, compression=None, extra_seconds=lambda request: 0, ping=0):
    """Of 100 requests."""
    compression, used = compression or Compression(), []
    for request in range(100):
        used.append(quality := compression.jpeg_quality)
        seconds = 8 * sizes[quality] / megabits / 1e6 + extra_seconds(request)
        compression.record(quality, sizes[quality], seconds, ping, period=0.5)
    return used


def test_a_quick_link_gets_raw_frames_despite_a_hiccup():
    assert set(qualities(1000, extra_seconds=lambda request: 0.1 * (request % 7 == 0))) == {None}


@pytest.mark.parametrize(("megabits", "raw_requests"), [(20, 1), (50, 2)])
def test_a_slow_link_gets_jpeg_and_keeps_it(megabits, raw_requests):
    assert qualities(megabits) == [None] * raw_requests + [90] * (100 - raw_requests)


def test_a_ping_that_was_measured_on_the_full_link_does_not_bring_raw_frames_back():
    assert set(qualities(20, ping=0.018)[1:]) == {90}


def test_the_quality_falls_only_while_frames_are_still_large():
    assert qualities(2, NOISE)[-1] == 50 and qualities(2)[-1] == 90
    assert set(qualities(0.1, {None: 6000})) == {None}


def test_raw_frames_come_back_with_the_link_but_are_tried_ever_less_often():
    compression, waits = Compression(), []
    for _ in range(2):
        qualities(20, compression=compression)
        waits.append(qualities(1000, compression=compression).index(None))
    assert 20 <= waits[0] < 35 and 40 <= waits[1] < 55
