from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from pi0_proto import policy_pb2 as pb
from pi0_server.fleet.roster import Presence, Roster
from pi0_server.monitoring.robots import RobotMetrics


def join(roster, name, now=0, robot_id=None, **status):
    presence = Presence(name, "peer", now, robot_id or name, sends_status=True)
    roster.add(presence)
    roster.hear_status(presence, pb.Status(state=pb.ROBOT_STATE_MOVING, **status))
    return presence


def states(roster, now):
    return {entry.name: entry.state for entry in roster.entries(now)}


def test_a_silent_robot_is_cut_off_until_it_returns_or_is_forgotten():
    roster = Roster()
    arm, other = join(roster, "arm"), join(roster, "other")
    assert states(roster, 2)["arm"] == pb.ROBOT_STATE_MOVING
    assert states(roster, 4)["arm"] == pb.ROBOT_STATE_CUT_OFF
    assert roster.count_cut_off_streams(4) == 2

    join(roster, "arm", now=5)  # before its dead stream has timed out
    roster.remove(arm)
    roster.remove(other)
    assert states(roster, 6) == {"arm": pb.ROBOT_STATE_MOVING, "other": pb.ROBOT_STATE_CUT_OFF}
    assert "other" not in states(roster, 601)


def test_a_robot_that_reconnected_and_then_left_is_not_cut_off():
    roster = Roster()
    dead = join(roster, "arm")
    roster.remove(join(roster, "arm", now=5, leaving=True))
    roster.remove(dead)
    assert states(roster, 16) == {}


def test_only_the_worst_names_have_series_and_they_stay_text():
    roster, registry, odd = Roster(), CollectorRegistry(), 'a"} 1\n\\ü{{x}}'
    for number in range(200):
        join(roster, f"arm-{number}", starved_share=number / 1000)
    for share in (0.5, 0.25, float("nan")):
        join(roster, odd, robot_id=str(share), starved_share=share)
    registry.register(RobotMetrics(lambda: roster.entries(1)))
    families = {
        family.name: family.samples
        for family in text_string_to_metric_families(generate_latest(registry).decode())
    }
    worst = {s.labels["robot"]: s.value for s in families["pi0_worst_robot_starved_share"]}
    assert worst.pop(odd) == 0.5 and set(worst) == {f"arm-{n}" for n in range(191, 200)}
    assert max(map(len, families.values())) == 10
