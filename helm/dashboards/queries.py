"""PromQL, for the replicas and policies that a dashboard's variables choose."""

POLICY, CHECKPOINT = 'name=~"$policy"', "name, fingerprint"
ENOUGH_EPISODES = 20  # with fewer, no success rate or verdict is shown
Z_95, Z_99 = 1.96, 2.58  # standard errors, for those levels of confidence


def now(metric, labels=""):
    chosen = ['namespace=~"$namespace"', 'job=~"$job"', 'instance=~"$instance"', labels]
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


def episodes(outcomes):
    """Each checkpoint's exact count over the dashboard's time range.

    increase() would extrapolate, and miss what a series counted before its first scrape. So this
    adds up each minute's growth, which for a new or restarted counter is its whole value.
    """
    counter = now("policy_episodes_total", f'{POLICY}, outcome=~"{outcomes}"')
    latest = f"last_over_time({counter}[1m])"
    before = f"last_over_time({counter}[1h] offset 1m)"  # reaches back over failed scrapes
    growth = f"({latest} - {before} >= 0 or {latest} + 0)"  # + 0 drops the metric's name too
    return f"sum by ({CHECKPOINT}) (sum_over_time({growth}[$__range:1m]))"


SUCCESSES, EPISODES = episodes("success"), episodes("success|failure")


def wilson_bound(sign):
    """One end of the 95% interval for the rate of success. It holds for few episodes too."""
    square = round(Z_95**2, 2)
    spread = f"sqrt({SUCCESSES} * {episodes('failure')} / ({EPISODES} > 0) + {square / 4})"
    return f"({SUCCESSES} + {square / 2} {sign} {Z_95} * {spread}) / ({EPISODES} + {square})"


def canary_lead():
    """By how many standard errors each canary beats the current checkpoint (Agresti and Caffo)."""
    shares, variances = [], []
    for role in ("canary", "current"):
        info = now("policy_info", f'role="{role}"')
        successes, count = (
            f"sum by (name) ({total} and on ({CHECKPOINT}) {info})"
            for total in (SUCCESSES, EPISODES)
        )
        share = f"({successes} + 1) / (({count} >= {ENOUGH_EPISODES}) + 2)"
        shares.append(share)
        variances.append(f"(0.25 - ({share} - 0.5) ^ 2) / ({count} + 2)")  # p (1 - p) / n
    return f"({' - '.join(shares)}) / sqrt({' + '.join(variances)})"
