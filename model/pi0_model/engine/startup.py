"""Building the fastest engine that agrees with the plain path on this device."""

import logging
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch

from pi0_model.backends import compiled
from pi0_model.checkpoint.store import TensorStore
from pi0_model.engine.buckets import Buckets
from pi0_model.engine.check import Check, with_progress
from pi0_model.engine.costs import CostTable
from pi0_model.engine.device import broke_device
from pi0_model.engine.engine import Engine
from pi0_model.engine.fallback import Failures, first_that_works
from pi0_model.engine.memory import is_out_of_memory
from pi0_model.engine.paths import paths
from pi0_model.engine.plan import Plan
from pi0_model.engine.slices import never_beside_batches, pause
from pi0_model.engine.tuning import open_choices, tune
from pi0_model.engine.tuning_cache import TuningCache
from pi0_model.engine.weights import Weights, frozen_copy
from pi0_model.engine.workspace import Workspace, workspace_for
from pi0_model.network.model import Model
from pi0_model.recipe import Recipe

log = logging.getLogger(__name__)


class Shared(NamedTuple):
    """What the engines of one thread have in common, besides weights."""

    buffers: TensorStore
    tuned_plans: dict[str, Plan]
    costs: dict[str, CostTable]


def start_engine(model: Model | Callable[[], Model], recipe: Recipe, **options: Any) -> Engine:
    """Warm and checked, and sharing nothing. `options` are those of `start_among_others`.

    Given a model, the engine works on a copy, so the caller can go on training or save it. To save
    that memory, give a function that loads a model: the engine takes over what it returns, and
    calls it again if a slower path needs weights that a faster one has converted.
    """
    weights = Weights(partial(frozen_copy, model) if isinstance(model, Model) else model)
    return start_among_others(
        weights, recipe, Shared(TensorStore(), {}, {}), is_alone=True, **options
    )


def start_among_others(
    weights: Weights,
    recipe: Recipe,
    shared: Shared,
    *,
    is_alone: bool,
    compile: bool | None = None,
    max_batch: int | None = None,
    fp8: bool = False,
    fp8_vision: bool = False,
    int8: bool = False,
    plan: Plan | None = None,
    failures: Failures | None = None,
) -> Engine:
    """A path that fails gives way to a slower one.

    `plan` is the only path to try, in place of those that the other options select.
    `failures` is from the DeviceFaultError of an earlier process.
    """
    target = weights.target
    if target.on_gpu:
        torch.cuda.set_device(target.device)
    plans = [plan] if plan else paths(target, recipe, compile, fp8, fp8_vision, int8)
    for backend in plans[-1].all_backends():
        backend.require(target)
    # One observation already fills a CPU, so a batch there only makes every robot wait.
    buckets = Buckets.covering(recipe, max_batch or (8 if target.on_gpu else 1))
    failures = failures or Failures()
    plain = weights.plain(next_plan=next(iter(failures.untried(plans)), None))
    log.info("running the plain path, for comparison")
    # Each graph is checked. A CPU runs the same code for every shape, and at seconds a chunk.
    check = Check(plain, recipe, buckets, every_bucket=target.on_gpu or plans[0].graphs)
    del plain  # so that converting a matrix frees it

    def new_workspace(plan: Plan) -> Workspace:
        model = weights.for_plan(plan)
        pause()
        return workspace_for(model, recipe, buckets.largest_first()[0])

    def checked(plan: Plan, workspace: Workspace) -> Engine:
        if plan.graphs:
            engine = Engine(workspace, buckets, plan)
            for bucket in with_progress(f"rehearsing ({plan.name})", buckets.largest_first()):
                engine.rehearse(bucket)
            engine.share_buffers(shared.buffers)
            found = check.warm_and_verify(engine)
        else:
            # torch cannot compile on one thread while another runs compiled code, as it would here.
            with never_beside_batches() if plan.compiled else nullcontext():
                engine = Engine(workspace, buckets, plan)
                found = check.warm_and_verify(engine)
            engine.share_buffers(shared.buffers)
        log.info("engine: %s; within %.1e of the plain path", plan.name, max(found))
        return engine

    @torch.no_grad()
    def build(plan: Plan) -> Engine:
        log.info("preparing the path '%s'", plan.name)
        if plan.compiled:
            compiled.configure()
        if not any(open_choices(plan, target, batch) for batch in buckets.batches):
            return checked(plan, new_workspace(plan))
        cache = TuningCache(plan, target, recipe, buckets, shared.tuned_plans)
        if saved := cache.load():
            log.info("taking the choices that an earlier start tuned")
            try:
                return checked(saved, new_workspace(plan))
            except Exception as error:
                if is_out_of_memory(error):  # no fault of theirs
                    raise
                cache.forget()
                if broke_device(error, target.device):
                    raise
                log.warning("tuning again, since those choices fail: %s", error)
        workspace = new_workspace(plan)
        engine = checked(tune(plan, workspace, target, buckets, check), workspace)
        cache.save(engine.plan)
        return engine

    engine = first_that_works(plans, build, target, failures, is_alone)
    if recipe.policy != "pi0_fast":  # whose time depends on what its weights decode
        engine.costs = shared.costs.setdefault(_work_of(engine, recipe), engine.costs)
    return engine


def _work_of(engine: Engine, recipe: Recipe) -> str:
    """Equal for engines that take equally long, so each knows what the others have measured."""
    steps = recipe.action_horizon, recipe.num_steps, recipe.rtc_mode
    images = recipe.image_size, recipe.black_slots
    return repr((engine.name, engine.target.sizes, engine.buckets, steps, images))
