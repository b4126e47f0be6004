"""Write the chart's Grafana dashboards: python helm/dashboards.py"""

import json
from pathlib import Path

FOLDER = Path(__file__).parent / "pi0-serve/files/dashboards"
SOURCE = {"type": "prometheus", "uid": "${datasource}"}


def now(metric, labels=""):
    chosen = ['job=~"$job"', 'instance=~"$instance"', labels]
    return f"pi0_{metric}{{{', '.join(filter(None, chosen))}}}"


def rate(metric, by="", labels=""):
    return f"sum by ({by}) (rate({now(metric, labels)}[$__rate_interval]))"


def quantile(share, metric, by="", labels=""):
    buckets = rate(f"{metric}_bucket", f"le, {by}" if by else "le", labels)
    return f"histogram_quantile({share}, {buckets})"


def mean(metric, by="", labels=""):
    return f"{rate(f'{metric}_sum', by, labels)} / {rate(f'{metric}_count', by, labels)}"


def percentiles(metric, labels=""):
    return {f"p{p}": quantile(p / 100, metric, labels=labels) for p in (50, 90, 99)}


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


def variable(name, selector):
    return {
        "type": "query", "name": name, "datasource": SOURCE, "refresh": 2, "sort": 1,
        "query": f"label_values(pi0_ready{selector}, {name})",
        "includeAll": True, "multi": True, "allValue": ".*",
        "current": {"text": "All", "value": "$__all"},
    }  # fmt: skip


def dashboard(name, title, panels):
    x = y = 0
    for number, each in enumerate(panels, 1):
        each["id"], place = number, each["gridPos"]
        place |= {"x": x, "y": y}
        x, y = (0, y + place["h"]) if x + place["w"] == 24 else (x + place["w"], y)
    variables = [
        {"type": "datasource", "name": "datasource", "label": "data source", "query": "prometheus"},
        variable("job", ""),
        variable("instance", '{job=~"$job"}'),
    ]
    document = {
        "uid": f"pi0-{name}", "title": f"pi0-serve: {title}", "tags": ["pi0-serve"],
        "schemaVersion": 41, "refresh": "10s", "time": {"from": "now-30m", "to": "now"},
        "graphTooltip": 1, "templating": {"list": variables}, "panels": panels,
    }  # fmt: skip
    return f"pi0-{name}.json", json.dumps(document, indent=1) + "\n"


def dashboards():
    total, parts = 'stage="total"', 'stage!="total"'
    chunks = rate("requests_total", labels='outcome="chunk"')
    starved = f"{rate('robot_starved_ticks_total')} / {rate('robot_ticks_total')}"
    network = f"{mean('round_trip_seconds')} - {mean('stage_seconds', labels=total)}"
    live = f"count by (policy, fingerprint, engine) ({now('policy_info')})"
    latency = [
        graph(
            "Round trip",
            "From request to chunk, as robots measure it.",
            "s",
            percentiles("round_trip_seconds"),
        ),
        heat_map("Round trips", "Chunks a second, by their round trip.", "round_trip_seconds"),
        graph(
            "Time in the server",
            "From arrival to response.",
            "s",
            percentiles("stage_seconds", total),
        ),
        graph(
            "Where the time goes",
            "Means. The network's part is the round trip less the time in the server.",
            "s",
            {
                "{{stage}}": mean("stage_seconds", "stage", parts),
                "network": f"clamp_min({network}, 0)",
            },
            stacked=True,
        ),
        graph(
            "Stages at p99",
            "A long queue calls for more replicas.",
            "s",
            {"{{stage}}": quantile(0.99, "stage_seconds", "stage", parts)},
        ),
        graph(
            "Batch size",
            "The mean over chunks.",
            "short",
            {"{{instance}}": mean("batch_size", "instance")},
        ),
    ]
    fleet = [
        stat(
            "Ready replicas",
            "Those that take new robots.",
            "short",
            f"sum({now('ready')})",
            1,
            ("red", "green"),
        ),
        stat("Robots", "Controllers that have joined.", "short", f"sum({now('robots')})"),
        stat(
            "Room for",
            "More robots that would be admitted.",
            "short",
            f"sum({now('spare_robots')})",
            1,
            ("red", "green"),
        ),
        stat("Starved ticks", "Moving robots with no action.", "percentunit", starved, 0.001),
        stat(
            "Missed deadlines",
            "Chunks that left late.",
            "percentunit",
            f"{rate('deadlines_missed_total')} / {chunks}",
            0.01,
        ),
        stat(
            "Odd states",
            "Far outside the training range: check the units.",
            "percentunit",
            f"{rate('states_out_of_range_total')} / {chunks}",
            0.01,
        ),
        worst_robots(
            "Most starved robots", "Their share of the last minute.", "percentunit", "starved_share"
        ),
        worst_robots("Slowest round trips", "Each robot's latest.", "s", "round_trip_seconds"),
        worst_robots(
            "Longest silences", "Past 3 s, a robot counts as cut off.", "s", "silence_seconds"
        ),
        graph(
            "Cut off and held",
            "A replica counts a robot that it has lost for ten minutes.",
            "short",
            {"cut off": f"sum({now('robots_cut_off')})", "held": f"sum({now('robots_held')})"},
        ),
        graph(
            "Robots by replica",
            "Controllers that have joined.",
            "short",
            {"{{instance}}": now("robots")},
            stacked=True,
        ),
        graph(
            "Starved ticks by replica",
            "As robots report them.",
            "ops",
            {"{{instance}}": rate("robot_starved_ticks_total", "instance")},
        ),
        graph(
            "Requests",
            "By how they ended.",
            "reqps",
            {"{{outcome}}": rate("requests_total", "outcome")},
            stacked=True,
        ),
        graph(
            "Refusals",
            "By cause. Each replica's log has the first of each kind from each robot.",
            "reqps",
            {
                "{{cause}}": rate("refusals_total", "cause"),
                "full": rate("robots_refused_total"),
                "undecodable": rate("undecodable_chunks_total"),
            },
        ),
        graph(
            "Load",
            "The GPU's time in batches, and the places for robots that are taken.",
            "percentunit",
            {
                "GPU {{instance}}": rate("engine_busy_seconds_total", "instance"),
                "places {{instance}}": now("robot_load"),
            },
        ),
        graph(
            "Memory",
            "What torch holds on the GPU, the process on the host, and of that, large messages.",
            "bytes",
            {
                "GPU {{instance}}": now("device_memory_bytes"),
                "host {{instance}}": now("process_resident_memory_bytes"),
                "messages {{instance}}": now("large_message_bytes"),
            },
        ),
        graph(
            "What is live",
            "Replicas by checkpoint and engine path.",
            "short",
            {"{{policy}} {{fingerprint}}: {{engine}}": live},
            stacked=True,
        ),
        graph(
            "Open streams",
            "Controllers, and all other clients.",
            "short",
            {"{{instance}}": now("streams")},
            stacked=True,
        ),
    ]
    return dict(
        [dashboard("latency", "latency", latency), dashboard("fleet", "fleet health", fleet)]
    )


if __name__ == "__main__":
    for file, text in dashboards().items():
        (FOLDER / file).write_text(text)
