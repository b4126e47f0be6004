"""Choosing among a backend's candidates, by checking and timing each on this device."""

import json
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from pi0_model.backends.backend import STAGES, Choice, Stage, Target
from pi0_model.backends.registry import BACKENDS
from pi0_model.engine.buckets import Bucket
from pi0_model.engine.check import Case
from pi0_model.engine.clocks import clock_for
from pi0_model.engine.comparison import differences, excess
from pi0_model.engine.cuda_graphs import Work, capture
from pi0_model.engine.plan import Plan, Tuned
from pi0_model.engine.workspace import Workspace
from pi0_model.sampling.passes import Trace

log = logging.getLogger(__name__)

_REPLAYS = 3
_WORTHWHILE = 0.995  # a smaller gain is noise, and would only make restarts differ


def fastest(cost: Callable[[Choice], float], candidates: Mapping[str, Sequence[Any]]) -> Choice:
    """Coordinate descent. Kernels overlap with their neighbours, so each is timed among them."""
    starts: list[Choice] = [dict.fromkeys(candidates), {op: t[0] for op, t in candidates.items()}]
    best_cost, best = min(((cost(start), start) for start in starts), key=lambda trial: trial[0])
    for op, options in candidates.items():
        for other in [option for option in (*options, None) if option != best[op]]:
            trial = {**best, op: other}
            if (trial_cost := cost(trial)) < _WORTHWHILE * best_cost:
                best_cost, best = trial_cost, trial
    return best


def tune(
    plan: Plan, workspace: Workspace, target: Target, bucket: Bucket, cases: Sequence[Case]
) -> Plan:
    """`plan`, with each choice that it lacks for this bucket's batch size."""
    open_choices = [
        (stage, name, candidates)
        for stage, names in plan.backends.items()
        for name in names
        if plan.choice(stage, bucket.batch, name) is None
        and (candidates := BACKENDS[name].candidates(target, stage, bucket.batch))
    ]
    if not open_choices:
        return plan
    with workspace.forced([case.expected for case in cases]):
        trials = _Trials(plan, workspace, target, bucket, cases)
        for stage, name, candidates in open_choices:
            undecided = Tuned(stage, bucket.batch, name, {})
            choice = fastest(partial(trials.cost, plan, undecided), candidates)
            plan = _with_choice(plan, undecided, choice)
            log.info("%s for %s at batch %d: %s", name, stage, bucket.batch, json.dumps(choice))
    return plan


def _with_choice(plan: Plan, undecided: Tuned, choice: Choice) -> Plan:
    return replace(plan, tuned=(*plan.tuned, replace(undecided, choice=choice)))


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
        self._clock = clock_for(target.device, _REPLAYS + 1)
        workspace.load_images(items, bucket)
        workspace.load_rest(items)
        self._untuned = {stage: self._work(untuned, stage) for stage in STAGES}
        self._expected = self._traces(self._untuned)

    def cost(self, plan: Plan, undecided: Tuned, choice: Choice) -> float:
        """The stage's milliseconds, or infinity if the choice is wrong or does not fit."""
        work = self._work(_with_choice(plan, undecided, choice), undecided.stage)
        try:
            if plan.graphs:
                work = capture(work)
            traces = self._traces(self._untuned | {undecided.stage: work})
        except Exception as error:
            if BACKENDS[undecided.backend].is_too_large(error):
                return math.inf
            raise
        allowed = plan.tolerance(self._target.dtype)
        for actual, expected in zip(traces, self._expected, strict=True):
            if how := excess(differences(actual, expected, steps=1), allowed):
                log.warning("dropping the choice %s, which is off %s", json.dumps(choice), how)
                return math.inf
        work()  # so that the device is busy when the clock starts
        for i in range(_REPLAYS):
            self._clock.mark(i)
            work()
        self._clock.mark(_REPLAYS)
        return min(self._clock.intervals_ms())

    def _work(self, plan: Plan, stage: Stage) -> Work:
        ops = plan.ops(self._target, stage, self._bucket.batch)
        work = partial(
            getattr(self._workspace, stage), *self._workspace.shape(stage, self._bucket), ops
        )
        return partial(work, steps=1) if stage == "denoise" else work

    def _traces(self, stages: Mapping[Stage, Work]) -> list[Trace]:
        self._workspace.clear_cache()  # or a kernel that wrote nothing would seem right
        stages["vision"]()
        stages["prefix"]()
        prefixes = self._workspace.exchange_prefixes(self._bucket, self._plain)
        stages["denoise"]()
        return self._workspace.traces(prefixes, self._workspace.outputs(len(prefixes)))
