"""When a slice may run, on a made-up clock."""

from pi0_server.batching.slices import PATIENCE_SECONDS, Slice


def test_a_slice_waits_for_slack_and_then_settles_for_the_most_that_it_has_seen():
    waiting, later = Slice(print, seconds=0.2, arrived=0), 1.5 * PATIENCE_SECONDS
    assert Slice(print, 0.2, 0).may_run(slack=0.2, now=0)
    assert not waiting.may_run(slack=0.15, now=0)
    assert not waiting.may_run(slack=0.05, now=later)
    assert waiting.may_run(slack=0.14, now=later)
    assert waiting.may_run(slack=-1, now=3 * PATIENCE_SECONDS)
