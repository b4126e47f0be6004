"""Prometheus metrics. No label here takes a value from a client; robots.py has those that do."""

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
)

from pi0_proto import policy_pb2 as pb
from pi0_server.monitoring.policies import OUTCOMES, SECONDS, CheckpointMetrics, PolicyMetrics

_STAGES = ("prepare", "queue", "vision", "prefix", "denoise", "total")
_CAUSES = ("camera", "frame", "state", "prompt", "request", "token", "streams", "rate", "policy")
_MOST_TICKS, _LONGEST_MS = 10**6, 3.6e6  # in one report


class Metrics:
    def __init__(self) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = registry = CollectorRegistry()
        ProcessCollector(namespace="pi0", registry=registry)
        self.ready = Gauge("pi0_ready", "1 while policies are served.", registry=registry)
        self.policies = PolicyMetrics(registry)
        self.policies_problems = Gauge(
            "pi0_policies_problems", "Why the policies file is not served.", registry=registry
        )
        self.loading = Gauge(
            "pi0_policies_loading", "1 while a checkpoint loads.", registry=registry
        )
        loads = Counter("pi0_policy_loads", "Loads that ended.", ["outcome"], registry=registry)
        self.loads = {outcome: loads.labels(outcome) for outcome in ("loaded", "failed")}
        self.streams_expired = Counter(
            "pi0_streams_expired", "Streams that outstayed an old checkpoint.", registry=registry
        )
        self.engine_fallback = Gauge(
            "pi0_engine_fallback", "1 if a faster path failed at start-up.", registry=registry
        )
        self.streams = Gauge("pi0_streams", "Open Infer streams.", registry=registry)
        self.message_bytes = Gauge(
            "pi0_large_message_bytes", "Memory lent to large messages.", registry=registry
        )
        self.token_file_problems = Gauge(
            "pi0_token_file_problems", "What is wrong with the token file now.", registry=registry
        )
        self.dropped_records = Gauge(
            "pi0_dropped_records", "Entries that --record has had to drop.", registry=registry
        )
        self.robots = Gauge("pi0_robots", "Joined, and not cut off.", registry=registry)
        self.robots_refused = Counter(
            "pi0_robots_refused", "Joins refused for lack of capacity.", registry=registry
        )
        self.deadlines_missed = Counter(
            "pi0_deadlines_missed", "Chunks that left after their deadline.", registry=registry
        )
        self.spare_robots = Gauge(
            "pi0_spare_robots", "How many more robots would be admitted.", registry=registry
        )
        self.robot_load = Gauge(
            "pi0_robot_load",
            "The share of its places for robots that are taken.",
            registry=registry,
        )
        self.engine_seconds = Counter(
            "pi0_engine_busy_seconds", "The device's time in batches.", registry=registry
        )
        self.device_memory = Gauge(
            "pi0_device_memory_bytes", "GPU memory that torch holds.", registry=registry
        )
        self.weight_bytes = Gauge(
            "pi0_weight_bytes", "Weights held; shared ones count once.", registry=registry
        )
        self.far_states = Counter(
            "pi0_states_out_of_range", "Served states far from training.", registry=registry
        )
        self._ticks = Counter("pi0_robot_ticks", "Moving robots' ticks.", registry=registry)
        self._starved_ticks = Counter(
            "pi0_robot_starved_ticks", "Those that had no action.", registry=registry
        )
        self._round_trip = Histogram(
            "pi0_round_trip_seconds", "From request to chunk, as robots measure it.",
            buckets=SECONDS, registry=registry,
        )  # fmt: skip
        refusals = Counter(
            "pi0_refusals", "Refused requests and streams.", ["cause"], registry=registry
        )
        self.refusals = {cause: refusals.labels(cause) for cause in _CAUSES}
        self.undecodable = Counter(
            "pi0_undecodable_chunks", "π0-FAST generations that were no chunk.", registry=registry
        )
        self._zero_filled = Counter(
            "pi0_zero_filled_chunks", "π0-FAST chunks that were filled out.", registry=registry
        )
        requests = Counter("pi0_requests", "Answered requests.", ["outcome"], registry=registry)
        self._requests = {outcome: requests.labels(outcome) for outcome in OUTCOMES}
        stages = Histogram(
            "pi0_stage_seconds", "A chunk's time in each stage.", ["stage"],
            buckets=SECONDS, registry=registry,
        )  # fmt: skip
        self._stages = {f"{stage}_ms": stages.labels(stage) for stage in _STAGES}
        self._batch_size = Histogram(
            "pi0_batch_size", "The size of the batch that each chunk was in.",
            buckets=(1, 2, 4, 8, 16, 32, 64), registry=registry,
        )  # fmt: skip

    def add_report(self, report: pb.Report, checkpoint: CheckpointMetrics | None) -> None:
        if 0 < report.ticks <= _MOST_TICKS:
            starved_ticks = min(report.starved_ticks, report.ticks)
            self._ticks.inc(report.ticks)
            self._starved_ticks.inc(starved_ticks)
            if checkpoint:
                checkpoint.ticks.inc(report.ticks)
                checkpoint.starved_ticks.inc(starved_ticks)
        if 0 < report.round_trip_ms <= _LONGEST_MS:
            self._round_trip.observe(report.round_trip_ms / 1e3)

    def count(self, response: pb.InferResponse, checkpoint: CheckpointMetrics | None) -> None:
        outcome = str(response.WhichOneof("outcome"))
        if outcome == "error":
            outcome = pb.ErrorCode.Name(response.error.code).removeprefix("ERROR_CODE_").lower()
        if outcome in self._requests:
            self._requests[outcome].inc()
            if checkpoint:
                checkpoint.requests[outcome].inc()
        if outcome == "chunk":
            for name, histogram in self._stages.items():
                histogram.observe(getattr(response.chunk.timings, name) / 1e3)
            if response.chunk.zero_filled:
                self._zero_filled.inc()
            self._batch_size.observe(response.chunk.timings.batch_size)
