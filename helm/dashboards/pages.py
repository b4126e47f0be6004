"""What each dashboard shows."""

from helm.dashboards.grafana import (
    canary_verdicts,
    dashboard,
    graph,
    heat_map,
    stat,
    table,
    variable,
    worst_robots,
)
from helm.dashboards.queries import (
    CHECKPOINT,
    ENOUGH_EPISODES,
    EPISODES,
    POLICY,
    SUCCESSES,
    mean,
    now,
    percentiles,
    quantile,
    rate,
    wilson_bound,
)


def latency_panels():
    total, parts = 'stage="total"', 'stage!="total"'
    network = f"{mean('round_trip_seconds')} - {mean('stage_seconds', labels=total)}"
    return [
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


def fleet_panels():
    chunks = rate("requests_total", labels='outcome="chunk"')
    starved = f"{rate('robot_starved_ticks_total')} / {rate('robot_ticks_total')}"
    live = f"count by (name, role, policy, fingerprint, engine) ({now('policy_info')})"
    return [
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
            {"{{name}} {{role}}: {{policy}} {{fingerprint}}, {{engine}}": live},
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


def policy_panels():
    def each(metric, labels=POLICY):
        return rate(f"policy_{metric}", CHECKPOINT, labels)

    def by_checkpoint(title, description, unit, query, stacked=False):
        return graph(title, description, unit, {"{{name}} {{fingerprint}}": query}, stacked)

    robots = f"sum by ({CHECKPOINT}) ({now('policy_robots', POLICY)})"
    chunks = each("requests_total", f'{POLICY}, outcome="chunk"')
    others = each("requests_total", f'{POLICY}, outcome!~"chunk|superseded"')
    return [
        canary_verdicts(),
        table(
            "Success of each checkpoint",
            "Episodes that robots ended with reset(success=...) in the time range. The true rate "
            "is between the last two columns, with 95% confidence. The measured rate shows from "
            f"{ENOUGH_EPISODES} episodes on.",
            {
                "robots now": ("none", robots),
                "episodes": ("none", EPISODES),
                "successes": ("none", SUCCESSES),
                "success rate": ("percentunit", f"{SUCCESSES} / ({EPISODES} >= {ENOUGH_EPISODES})"),
                "at least": ("percentunit", wilson_bound("-")),
                "at most": ("percentunit", wilson_bound("+")),
            },
        ),
        by_checkpoint("Robots", "Controllers that have joined.", "short", robots, stacked=True),
        graph(
            "Updates",
            "Replicas that are loading a checkpoint, and those that failed to apply a change.",
            "short",
            {
                "loading": f"sum({now('policies_loading')})",
                "failed": f"sum({now('policies_problems')} > bool 0)",
            },
        ),
        by_checkpoint(
            "Time in the server at p99",
            "From arrival to chunk.",
            "s",
            f"{quantile(0.99, 'policy_request_seconds', CHECKPOINT, POLICY)} > 0",  # if in use
        ),
        by_checkpoint(
            "GPU time",
            "1 is all of one GPU.",
            "short",
            each("engine_busy_seconds_total"),
            stacked=True,
        ),
        by_checkpoint(
            "Starved ticks",
            "Moving robots with no action.",
            "percentunit",
            f"{each('robot_starved_ticks_total')} / ({each('robot_ticks_total')} > 0)",
        ),
        by_checkpoint(
            "Missed deadlines",
            "Chunks that left late.",
            "percentunit",
            f"{each('deadlines_missed_total')} / ({chunks} > 0)",
        ),
        by_checkpoint("Chunks", "Requests that got actions.", "reqps", chunks, stacked=True),
        by_checkpoint("Errors", "Requests that were refused or failed.", "reqps", others),
    ]


def dashboards():
    policy = variable("policy", now("policy_info"), label="name")
    return dict(
        [
            dashboard("latency", "latency", latency_panels()),
            dashboard("fleet", "fleet health", fleet_panels()),
            dashboard("policies", "policies", policy_panels(), [policy], span="24h", refresh="1m"),
        ]
    )
