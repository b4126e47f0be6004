from pi0_client.link.vitals import TickCounts, Vitals
from pi0_proto import policy_pb2 as pb


def test_starvation_shows_for_a_minute():
    vitals, seen = Vitals(), []
    for second in range(70):
        counts = TickCounts(actions=50 * max(second - 3, 0), starved=50 * min(second, 3))
        vitals.sample(second, counts)
        seen.append(vitals.status(counts))
    states = [seen[second].state for second in (0, 2, 5)]
    assert states == [pb.ROBOT_STATE_IDLE, pb.ROBOT_STATE_STARVING, pb.ROBOT_STATE_MOVING]
    assert [seen[second].starved_share for second in (3, 6, 69)] == [1, 0.5, 0]


def test_a_move_never_ends_a_hold():
    vitals = Vitals()
    vitals.obey(pb.Order(number=1, hold=True, reason="why"))
    for latest in (None, pb.Order(number=2, hold=False)):
        vitals.on_moved(latest)
        assert vitals.hold.reason == "why"
