"""Choosing, on this GPU, between each compiled operation and its Triton kernel's tiles."""

import json
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from pi0_model.backends.triton import launch, tiles
from pi0_model.backends.triton.tiles import Tiling
from pi0_model.engine.buckets import Bucket
from pi0_model.engine.cuda_graphs import EventClock, capture
from pi0_model.engine.probes import relative_error
from pi0_model.engine.workspace import Workspace
from pi0_model.network.ops import Ops
from pi0_model.transforms import ModelInput

log = logging.getLogger(__name__)

_REPLAYS = 3
_WORTHWHILE = 0.995  # a smaller gain is noise, and would only make restarts differ

Choice = Mapping[str, Tiling | None]  # by operation; None is the compiled or unfused form


def with_kernels(compiled: Ops, choice: Choice) -> Ops:
    kernels = {op: partial(getattr(launch, op), tile) for op, tile in choice.items() if tile}
    return replace(compiled, **kernels)


def fastest(cost: Callable[[Choice], float], candidates: Mapping[str, Sequence[Tiling]]) -> Choice:
    """Coordinate descent. Kernels overlap with their neighbours, so each is timed among them."""
    starts: list[Choice] = [dict.fromkeys(candidates), {op: t[0] for op, t in candidates.items()}]
    best_cost, best = min(((cost(start), start) for start in starts), key=lambda trial: trial[0])
    for op, options in candidates.items():
        for tile in [option for option in (*options, None) if option != best[op]]:
            trial = {**best, op: tile}
            if (trial_cost := cost(trial)) < _WORTHWHILE * best_cost:
                best_cost, best = trial_cost, trial
    return best


def tune(
    workspace: Workspace,
    compiled: Ops,
    stages: Sequence[str],
    bucket: Bucket,
    probe: ModelInput,
    tolerance: float,
) -> dict[tuple[str, int], Ops]:
    """The fastest operations for each of `stages` at this batch size that agree with `compiled`."""
    batch = bucket.batch
    workspace.load_images([probe] * batch, bucket)
    workspace.load_rest([probe] * batch)
    workspace.vision(batch * bucket.cameras)
    prefix = partial(workspace.prefix, bucket)
    denoise = partial(workspace.generate, batch, bucket.cameras, steps=1)
    prefix(compiled)
    denoise(compiled)
    expected = workspace.witness(batch)
    clock = EventClock(_REPLAYS + 1)

    def cost(stage: Callable[[Ops], None], choice: Choice) -> float:
        try:
            replay = capture(partial(stage, with_kernels(compiled, choice)))
        except tiles.DOES_NOT_FIT:
            return float("inf")
        replay()
        for i in range(_REPLAYS):
            clock.mark(i)
            replay()
        clock.mark(_REPLAYS)
        if stage is prefix:
            denoise(compiled)
        if (error := relative_error(workspace.witness(batch), expected)) > tolerance:
            log.warning("dropping the kernels %s, which are off by %.1e", choice, error)
            return float("inf")
        return min(clock.intervals_ms())

    tuned = {}
    for name, stage, candidates in (
        ("denoise", denoise, tiles.for_expert(batch)),
        ("prefix", prefix, tiles.for_prefix(batch)),
    ):
        if name not in stages:
            continue
        choice = fastest(partial(cost, stage), candidates)
        tuned[name, batch] = with_kernels(compiled, choice)
        chosen = (f"{op} {json.dumps(tile) if tile else 'none'}" for op, tile in choice.items())
        log.info("kernels for %s at batch %d: %s", name, batch, ", ".join(chosen))
    return tuned
