"""Choosing among a backend's candidates, by checking and timing each on this device."""

import itertools
import json
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from pi0_model.backends.backend import STAGES, Choice, Stage, Target
from pi0_model.backends.registry import BACKENDS
from pi0_model.engine.buckets import Bucket, Buckets
from pi0_model.engine.check import Case, Check
from pi0_model.engine.clocks import clock_for
from pi0_model.engine.comparison import differences, excess
from pi0_model.engine.cuda_graphs import Work, capture
from pi0_model.engine.device import broke_device
from pi0_model.engine.memory import is_out_of_memory
from pi0_model.engine.plan import Plan, Tuned
from pi0_model.engine.slices import uninterrupted
from pi0_model.engine.workspace import Workspace
from pi0_model.sampling.passes import Trace

log = logging.getLogger(__name__)

_REPLAYS = 3
_WORTHWHILE = 0.995  # a smaller gain is noise, and would only make replicas differ
_WORTH_PADDING = 0.98


def fastest(cost: Callable[[Choice], float], candidates: Mapping[str, Sequence[Any]]) -> Choice:
    """Coordinate descent. Kernels overlap with their neighbours, so each is timed among them."""
    starts: list[Choice] = [dict.fromkeys(candidates), {op: t[0] for op, t in candidates.items()}]
    best_cost, best = min(((cost(start), start) for start in starts), key=lambda trial: trial[0])
    for op, options in candidates.items():
        for other in [option for option in (*options, None) if option != best[op]]:
            trial = {**best, op: other}
            # Any gain over the operation below counts, since a start need then not trace that.
            bar = best_cost if best[op] is None else _WORTHWHILE * best_cost
            if (trial_cost := cost(trial)) < bar:
                best_cost, best = trial_cost, trial
    return best


def open_choices(
    plan: Plan, target: Target, batch: int
) -> list[tuple[Tuned, Mapping[str, Sequence[Any]]]]:
    """Each choice that `plan` lacks for this batch size, with its candidates."""
    return [
        (Tuned(stage, batch, name, {}), candidates)
        for stage, names in plan.backends.items()
        for name in names
        if plan.choice(stage, batch, name) is None
        and (candidates := BACKENDS[name].candidates(target, stage, batch))
    ]


def tune(plan: Plan, workspace: Workspace, target: Target, buckets: Buckets, check: Check) -> Plan:
    """`plan`, with each choice that it lacks."""
    for bucket in buckets.usual(workspace.sampler.recipe):
        cases = check.cases(bucket)
        with workspace.forced([case.expected for case in cases]):
            trials = _Trials(plan, workspace, target, bucket, cases)
            for undecided, candidates in open_choices(plan, target, bucket.batch):
                plan = replace(
                    plan, tuned=(*plan.tuned, trials.decide(plan, undecided, candidates))
                )
    if not plan.graphs:
        return plan

    def prefix_ms(bucket: Bucket) -> float:
        work = partial(workspace.prefix, bucket, plan.ops(target, "prefix", bucket.batch))
        return _milliseconds(capture(work), target)

    return replace(plan, slow_buckets=slow_buckets(prefix_ms, buckets))


def slow_buckets(cost: Callable[[Bucket], float], buckets: Buckets) -> tuple[Bucket, ...]:
    """Those that cost more than one with a longer text: some row counts suit a product badly."""
    slow = []
    for batch, cameras in itertools.product(buckets.batches, buckets.cameras):
        least = math.inf
        for bucket in (Bucket(batch, cameras, text) for text in reversed(buckets.texts)):
            if least < _WORTH_PADDING * (bucket_cost := cost(bucket)):
                slow.append(bucket)
            else:
                least = bucket_cost
    return tuple(slow)


def _milliseconds(work: Work, target: Target) -> float:
    clock = clock_for(target.device, _REPLAYS + 1)
    with uninterrupted("timing"):
        work()  # so that the device is busy when the clock starts
        for i in range(_REPLAYS):
            clock.mark(i)
            work()
        clock.mark(_REPLAYS)
    return min(clock.intervals_ms())


class _Trials:
    """One batch, up to its first Euler step or token. Candidates must agree with `untuned`."""

    def __init__(
        self,
        untuned: Plan,
        workspace: Workspace,
        target: Target,
        bucket: Bucket,
        cases: Sequence[Case],
    ) -> None:
        self._workspace, self._target, self._bucket = workspace, target, bucket
        items, self._plain = [case.item for case in cases], [case.expected for case in cases]
        workspace.load_images(items, bucket)
        workspace.load_rest(items)
        self._untuned = {stage: self._work(untuned, stage) for stage in STAGES}
        self._expected = self._traces(self._untuned)

    def decide(
        self, plan: Plan, undecided: Tuned, candidates: Mapping[str, Sequence[Any]]
    ) -> Tuned:
        trials = []

        def cost(choice: Choice) -> float:
            trials.append((choice, self._cost(plan, replace(undecided, choice=choice))))
            return trials[-1][1]

        choice = fastest(cost, candidates)
        what = undecided.backend, undecided.stage, undecided.batch
        log.info("%s for %s at batch %d: %s", *what, json.dumps(choice))
        return replace(undecided, choice=choice, trials=tuple(trials))

    def _cost(self, plan: Plan, tried: Tuned) -> float:
        """The stage's milliseconds, or infinity if the choice fails, is wrong or does not fit."""
        work = self._work(replace(plan, tuned=(*plan.tuned, tried)), tried.stage)
        choice = json.dumps(tried.choice)
        try:
            if plan.graphs:
                work = capture(work)
            traces = self._traces(self._untuned | {tried.stage: work})
        except Exception as error:
            # Memory may be short only for now, and the choices are saved for later starts.
            if is_out_of_memory(error) or broke_device(error, self._target.device):
                raise
            if not BACKENDS[tried.backend].is_too_large(error):
                log.warning("dropping the choice %s, which fails: %.600r", choice, error)
            return math.inf
        allowed = plan.tolerance(self._target.dtype)
        for actual, expected in zip(traces, self._expected, strict=True):
            if how := excess(differences(actual, expected, steps=1), allowed):
                log.warning("dropping the choice %s, which is off %s", choice, how)
                return math.inf
        return _milliseconds(work, self._target)

    def _work(self, plan: Plan, stage: Stage) -> Work:
        ops = plan.ops(self._target, stage, self._bucket.batch)
        work = partial(
            getattr(self._workspace, stage), *self._workspace.shape(stage, self._bucket), ops
        )
        return partial(work, steps=1) if stage == "denoise" else work

    def _traces(self, stages: Mapping[Stage, Work]) -> list[Trace]:
        self._workspace.clear_cache()  # or a kernel that wrote nothing would seem right
        stages["vision"]()
        features = self._workspace.exchange_features(self._bucket, self._plain)
        stages["prefix"]()
        prefixes = self._workspace.exchange_prefixes(self._bucket, self._plain)
        stages["denoise"]()
        return self._workspace.traces(features, prefixes, self._workspace.outputs(len(prefixes)))
