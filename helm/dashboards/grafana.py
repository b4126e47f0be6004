"""Panels and dashboards, in Grafana's JSON."""

import json

from helm.dashboards.queries import (
    CHECKPOINT,
    ENOUGH_EPISODES,
    POLICY,
    Z_99,
    canary_lead,
    now,
    rate,
)

SOURCE = {"type": "prometheus", "uid": "${datasource}"}
_INSTANT = {"instant": True, "range": False}  # one value, at the end of the time range


def panel(kind, title, description, unit, queries, width, defaults=None, options=None, **target):
    return {
        "type": kind,
        "title": title,
        "description": description,
        "datasource": SOURCE,
        "gridPos": {"w": width, "h": 4 if kind == "stat" else 8},
        "fieldConfig": {"defaults": {"unit": unit, **(defaults or {})}, "overrides": []},
        "options": options or {},
        "targets": [
            {
                "refId": chr(65 + i),
                "datasource": SOURCE,
                "expr": query,
                "legendFormat": legend,
                **target,
            }
            for i, (legend, query) in enumerate(queries.items())
        ],
    }


def graph(title, description, unit, queries, stacked=False):
    custom = {"stacking": {"mode": "normal"}, "fillOpacity": 60} if stacked else {}
    return panel("timeseries", title, description, unit, queries, 12, {"min": 0, "custom": custom})


def stat(title, description, unit, query, changes_at=None, colours=("green", "red")):
    steps = [{"color": colours[0], "value": None}]
    steps += [{"color": colours[1], "value": changes_at}] if changes_at else []
    thresholds = {"thresholds": {"mode": "absolute", "steps": steps}}
    return panel("stat", title, description, unit, {title: query}, 4, thresholds)


def heat_map(title, description, metric):
    options = {"calculate": False, "yAxis": {"unit": "s"}}
    queries = {"{{le}}": rate(f"{metric}_bucket", "le")}
    return panel(
        "heatmap", title, description, "short", queries, 12, options=options, format="heatmap"
    )


def worst_robots(title, description, unit, metric):
    query = f"topk(10, max by (robot) ({now(f'worst_robot_{metric}')}))"
    return graph(title, description, unit, {"{{robot}}": query})


def table(title, description, columns):
    """A row for each checkpoint. `columns` maps each heading to its unit and its query."""
    info = now("policy_info", POLICY)
    seen = f"group by ({CHECKPOINT}) (last_over_time({info}[$__range]))"
    unloaded = f'label_replace({seen}, "role", "unloaded", "", "")'
    rows = f"group by ({CHECKPOINT}, role) ({info} or on ({CHECKPOINT}) {unloaded})"
    queries = {
        heading: f"({query}) * on ({CHECKPOINT}) group_right () {rows}"
        for heading, (_, query) in columns.items()
    }
    result = panel("table", title, description, "none", queries, 24, format="table", **_INSTANT)
    result["transformations"] = [
        {"id": "merge", "options": {}},
        {"id": "organize", "options": {"excludeByName": {"Time": True}}},
        {"id": "sortBy", "options": {"sort": [{"field": "name"}]}},
    ]
    for target, (heading, (unit, _)) in zip(result["targets"], columns.items(), strict=True):
        settings = {"displayName": heading, "unit": unit, "decimals": 0}
        result["fieldConfig"]["overrides"].append(
            {
                "matcher": {"id": "byName", "options": f"Value #{target['refId']}"},
                "properties": [{"id": key, "value": value} for key, value in settings.items()],
            }
        )
    return result


def canary_verdicts():
    canaries = now("policy_info", f'{POLICY}, role="canary"')
    ranges = {
        "canary is worse": (-1e6, -Z_99, "red"),
        "too close or too early to tell": (-Z_99, Z_99, "text"),
        "canary is better": (Z_99, 1e6, "green"),
    }
    mappings = [
        {
            "type": "range",
            "options": {"from": low, "to": high, "result": {"text": text, "color": colour}},
        }
        for text, (low, high, colour) in ranges.items()
    ]
    return panel(
        "stat",
        "Canary against current",
        f"A verdict needs {ENOUGH_EPISODES} episodes on each side in the time range, and a "
        "difference that chance would give once in a hundred times. It assumes that both sides' "
        "robots have equally hard work.",
        "none",
        {"{{name}}": f"{canary_lead()} or group by (name) ({canaries}) * 0"},
        24,
        {"mappings": mappings, "noValue": "no canary"},
        {"textMode": "value_and_name"},
        **_INSTANT,
    )


def variable(name, series, label=None):
    return {
        "type": "query", "name": name, "datasource": SOURCE, "refresh": 2, "sort": 1,
        "query": f"label_values({series}, {label or name})",
        "includeAll": True, "multi": True, "allValue": ".*",
        "current": {"text": "All", "value": "$__all"},
    }  # fmt: skip


def dashboard(name, title, panels, more_variables=(), span="30m", refresh="10s"):
    x = y = 0
    for number, each in enumerate(panels, 1):
        each["id"], place = number, each["gridPos"]
        place |= {"x": x, "y": y}
        x, y = (0, y + place["h"]) if x + place["w"] == 24 else (x + place["w"], y)
    variables = [
        {"type": "datasource", "name": "datasource", "label": "data source", "query": "prometheus"},
        variable("namespace", "pi0_ready"),
        variable("job", 'pi0_ready{namespace=~"$namespace"}'),
        variable("instance", 'pi0_ready{namespace=~"$namespace", job=~"$job"}'),
        *more_variables,
    ]
    document = {
        "uid": f"pi0-{name}", "title": f"pi0-serve: {title}", "tags": ["pi0-serve"],
        "schemaVersion": 41, "refresh": refresh, "time": {"from": f"now-{span}", "to": "now"},
        "graphTooltip": 1, "templating": {"list": variables}, "panels": panels,
    }  # fmt: skip
    return f"pi0-{name}.json", json.dumps(document, indent=1) + "\n"
