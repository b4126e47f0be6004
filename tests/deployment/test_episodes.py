"""The policies dashboard's statistics, computed by promtool from made-up counters."""

import math

import yaml

from helm.dashboards.pages import policy_panels
from tests.deployment.tools import run, with_variables

VERDICTS, TABLE = policy_panels()[:2]
COLUMNS = {
    override["properties"][0]["value"]: target["expr"]
    for override, target in zip(TABLE["fieldConfig"]["overrides"], TABLE["targets"], strict=True)
}


def checkpoint(fingerprint, role, successes, failures, instance="a", info="1+0x10"):
    """Its series in promtool's notation, with a sample each minute."""
    labels = f'job="pi0-serve", instance="{instance}", name="fold", fingerprint="{fingerprint}"'
    return {
        f'pi0_policy_info{{{labels}, role="{role}"}}': info,
        f'pi0_policy_episodes_total{{{labels}, outcome="success"}}': successes,
        f'pi0_policy_episodes_total{{{labels}, outcome="failure"}}': failures,
    }


def check(folder, series, expected, span="24h"):
    """`expected` maps a query to its values by labels, to two places, after ten minutes."""
    test = {
        "interval": "1m",
        "input_series": [{"series": name, "values": values} for name, values in series.items()],
        "promql_expr_test": [
            {
                "expr": f"round(100 * ({with_variables(query, span)}))",
                "eval_time": "10m",
                "exp_samples": [{"labels": k, "value": round(100 * v)} for k, v in rows.items()],
            }
            for query, rows in expected.items()
        ],
    }
    (folder / "test.yaml").write_text(yaml.safe_dump({"tests": [test]}))
    assert "SUCCESS" in run("promtool", "test", "rules", folder / "test.yaml")


def row(fingerprint, role):
    return f'{{name="fold", fingerprint="{fingerprint}", role="{role}"}}'


def test_each_episode_counts_once(tmp_path):
    series = {
        **checkpoint("first-scraped-late", "canary", "_ _ _ _ _ _ _ _ 1 1 1", "_x8 2 2 2"),
        **checkpoint("restarted", "current", "0 5 9 stale _ 0 1 1 1 1 2", "0+0x10"),
        **checkpoint("restarted", "current", "0 3 stale _ _ _ _ _ _ 4 4", "0+0x10", instance="b"),
        **checkpoint("rolled-back", "old", "0 1 stale", "0 6 stale", info="_ 1 stale"),
        **checkpoint("rolled-back", "canary", "0 1 stale", "0 6 stale", info="1 stale"),
    }
    late, restarted = row("first-scraped-late", "canary"), row("restarted", "current")
    gone = row("rolled-back", "unloaded")
    check(tmp_path, series, {COLUMNS["episodes"]: {late: 3, restarted: 15, gone: 7}})
    check(tmp_path, series, {COLUMNS["successes"]: {late: 1, restarted: 2}}, span="150s")


def test_few_episodes_give_a_wide_interval_and_no_rate_or_verdict(tmp_path):
    series = checkpoint("v3", "current", "0+8x10", "0+2x10")
    series |= checkpoint("v4", "canary", "0+0x10", "0 3+0x9")
    series |= checkpoint("v2", "old", "0+0x10", "0+0x10")
    current, canary = row("v3", "current"), row("v4", "canary")
    # The bounds are those of scipy.stats.binomtest(...).proportion_ci(method="wilson").
    expected = {
        COLUMNS["episodes"]: {current: 100, canary: 3, row("v2", "old"): 0},
        COLUMNS["success rate"]: {current: 0.8},
        COLUMNS["at least"]: {current: 0.71, canary: 0},
        COLUMNS["at most"]: {current: 0.87, canary: 0.56},
        VERDICTS["targets"][0]["expr"]: {'{name="fold"}': 0},
    }
    check(tmp_path, series, expected)


def test_enough_episodes_show_that_a_canary_is_worse(tmp_path):
    series = checkpoint("v3", "current", "0+8x10", "0+2x10")
    series |= checkpoint("v4", "canary", "0+1x10", "0+2x10")
    canary, current = 11 / 32, 81 / 102
    error = math.sqrt(canary * (1 - canary) / 32 + current * (1 - current) / 102)
    lead = (canary - current) / error
    check(tmp_path, series, {VERDICTS["targets"][0]["expr"]: {'{name="fold"}': lead}})
    ranges = [mapping["options"] for mapping in VERDICTS["fieldConfig"]["defaults"]["mappings"]]
    shown = [each["result"]["text"] for each in ranges if each["from"] <= lead <= each["to"]]
    assert shown == ["canary is worse"]
