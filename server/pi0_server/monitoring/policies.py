"""Metrics for each checkpoint of each policy. Their labels come from the policies file alone."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import GaugeMetricFamily, InfoMetricFamily, Metric
from prometheus_client.registry import Collector

from pi0_proto import policy_pb2 as pb

OUTCOMES = ("chunk", "superseded", "invalid_observation", "inference_failed", "busy", "held")
SECONDS = (
    *(0.0005, 0.001, 0.002, 0.004, 0.007, 0.01, 0.015, 0.02, 0.03, 0.05, 0.075),
    *(0.1, 0.15, 0.25, 0.5, 1, 2.5, 5, 10, 30),
)
FREED_CHECKPOINTS = 8  # these keep their series, for late episodes and for the next scrape
_REMEMBERED_EPISODES = 16384
_LABELS = ("name", "fingerprint")


@dataclass(eq=False)
class CheckpointMetrics:
    labels: tuple[str, str]
    requests: dict[str, Counter]  # by outcome
    episodes: dict[str, Counter]
    request_seconds: Histogram
    deadlines_missed: Counter
    engine_seconds: Counter
    ticks: Counter
    starved_ticks: Counter
    versions: int = 0  # two can have one fingerprint, if only how they run differs


class PolicyMetrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"pi0_policy_{name}", text, (*_LABELS, *labels), registry=registry)

        self._requests = counter("requests", "Answered requests.", "outcome")
        self._episodes = counter("episodes", "Episodes whose end was reported.", "outcome")
        self._request_seconds = Histogram(
            "pi0_policy_request_seconds", "From a request's arrival to its chunk.", _LABELS,
            buckets=SECONDS, registry=registry,
        )  # fmt: skip
        self._counters = (
            counter("deadlines_missed", "Chunks that left after their deadline."),
            counter("engine_busy_seconds", "The device's time for its chunks."),
            counter("robot_ticks", "Moving robots' ticks."),
            counter("robot_starved_ticks", "Those that had no action."),
        )
        self._checkpoints: dict[tuple[str, str], CheckpointMetrics] = {}  # the last released last
        self._episode_ids: dict[str, None] = {}  # the oldest first

    def acquire(self, name: str, fingerprint: str) -> CheckpointMetrics:
        """Each series starts at 0, or Prometheus would miss its first increase."""
        labels = name, fingerprint
        if labels not in self._checkpoints:
            self._checkpoints[labels] = CheckpointMetrics(
                labels,
                {outcome: self._requests.labels(*labels, outcome) for outcome in OUTCOMES},
                {end: self._episodes.labels(*labels, end) for end in ("success", "failure")},
                self._request_seconds.labels(*labels),
                self._counters[0].labels(*labels),
                self._counters[1].labels(*labels),
                self._counters[2].labels(*labels),
                self._counters[3].labels(*labels),
            )
        self._checkpoints[labels].versions += 1
        return self._checkpoints[labels]

    def release(self, metrics: CheckpointMetrics) -> None:
        metrics.versions -= 1
        self._checkpoints[metrics.labels] = self._checkpoints.pop(metrics.labels)
        freed = [each for each in self._checkpoints.values() if not each.versions]
        for oldest in freed[:-FREED_CHECKPOINTS]:
            del self._checkpoints[oldest.labels]
            for outcome in oldest.requests:
                self._requests.remove(*oldest.labels, outcome)
            for end in oldest.episodes:
                self._episodes.remove(*oldest.labels, end)
            for family in (self._request_seconds, *self._counters):
                family.remove(*oldest.labels)

    def count_episode(self, episode: pb.Episode) -> bool:
        """Once for each id. False if its checkpoint has no series."""
        if (metrics := self._checkpoints.get((episode.policy_name, episode.fingerprint))) is None:
            return False
        if episode.id not in self._episode_ids:
            metrics.episodes["success" if episode.success else "failure"].inc()
            self._episode_ids[episode.id] = None
            if len(self._episode_ids) > _REMEMBERED_EPISODES:
                del self._episode_ids[next(iter(self._episode_ids))]
        return True


class Loaded(NamedTuple):
    entry: pb.CheckpointEntry
    description: pb.DescribeResponse


class LoadedMetrics(Collector):
    """The series that exist only while their checkpoint is loaded."""

    def __init__(self, list_loaded: Callable[[], list[Loaded]]) -> None:
        self._list_loaded = list_loaded

    def collect(self) -> Iterator[Metric]:
        info = InfoMetricFamily("pi0_policy", "Each loaded checkpoint, and its engine.")
        robots = GaugeMetricFamily("pi0_policy_robots", "Joined robots.", labels=_LABELS)
        share = GaugeMetricFamily("pi0_policy_canary_share", "Of the robots.", labels=_LABELS)
        counts: dict[tuple[str, str], int] = {}
        described: list[dict[str, str]] = []
        for entry, description in self._list_loaded():
            labels = entry.policy_name, entry.fingerprint
            counts[labels] = counts.get(labels, 0) + entry.robots
            values = dict(zip(_LABELS, labels, strict=True), role=entry.role)
            values |= {"policy": description.policy, "engine": description.engine}
            if values not in described:
                described.append(values)
                info.add_metric([], values)
            if entry.role == "canary":
                share.add_metric(labels, round(entry.share, 6))  # the wire has 32 bits
        for labels, count in counts.items():
            robots.add_metric(labels, count)
        yield from (info, robots, share)
