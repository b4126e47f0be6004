"""Building the fastest engine that agrees with the plain path on this device."""

import logging
from collections.abc import Callable
from functools import partial

import torch

from pi0_model.engine.buckets import Buckets
from pi0_model.engine.check import Check
from pi0_model.engine.device import broke_device
from pi0_model.engine.engine import Engine
from pi0_model.engine.fallback import Failures, first_that_works
from pi0_model.engine.paths import paths
from pi0_model.engine.plan import Plan
from pi0_model.engine.tuning import open_choices, tune
from pi0_model.engine.tuning_cache import TuningCache
from pi0_model.engine.weights import Weights, frozen_copy
from pi0_model.engine.workspace import Workspace, workspace_for
from pi0_model.network.model import Model
from pi0_model.recipe import Recipe

log = logging.getLogger(__name__)


def start_engine(
    model: Model | Callable[[], Model],
    recipe: Recipe,
    *,
    compile: bool | None = None,
    max_batch: int | None = None,
    fp8: bool = False,
    fp8_vision: bool = False,
    int8: bool = False,
    plan: Plan | None = None,
    failures: Failures | None = None,
) -> Engine:
    """Warm and checked. A path that fails gives way to a slower one.

    Given a model, the engine works on a copy, so the caller can go on training or save it. To save
    that memory, give a function that loads a model: the engine takes over what it returns, and
    calls it again if a slower path needs weights that a faster one has converted.

    `plan` is the only path to try, in place of those that the other options select.
    `failures` is from the DeviceFaultError of an earlier process.
    """
    weights = Weights(partial(frozen_copy, model) if isinstance(model, Model) else model)
    target = weights.target
    if target.on_gpu:
        torch.cuda.set_device(target.device)
    plans = [plan] if plan else paths(target, recipe, compile, fp8, fp8_vision, int8)
    for backend in plans[-1].all_backends():
        backend.require(target)
    # One observation already fills a CPU, so a batch there only makes every robot wait.
    buckets = Buckets.covering(recipe, max_batch or (8 if target.on_gpu else 1))
    log.info("running the plain path, for comparison")
    # Each graph is checked. A CPU runs the same code for every shape, and at seconds a chunk.
    check = Check(weights.plain(), recipe, buckets, every_bucket=target.on_gpu or plans[0].graphs)

    def new_workspace(plan: Plan) -> Workspace:
        return workspace_for(weights.for_plan(plan), recipe, buckets.largest_first()[0])

    def checked(plan: Plan, workspace: Workspace) -> Engine:
        engine = Engine(workspace, buckets, plan)
        found = check.warm_and_verify(engine)
        log.info("engine: %s; within %.1e of the plain path", plan.name, max(found))
        return engine

    @torch.no_grad()
    def build(plan: Plan) -> Engine:
        log.info("preparing the path '%s'", plan.name)
        if not any(open_choices(plan, target, batch) for batch in buckets.batches):
            return checked(plan, new_workspace(plan))
        cache = TuningCache(plan, target, recipe, buckets)
        if saved := cache.load():
            log.info("taking the choices that an earlier start tuned")
            try:
                return checked(saved, new_workspace(plan))
            except Exception as error:
                cache.forget()
                if broke_device(error, target.device):
                    raise
                log.warning("tuning again, since those choices fail: %s", error)
        workspace = new_workspace(plan)
        engine = checked(tune(plan, workspace, target, buckets, check), workspace)
        cache.save(engine.plan)
        return engine

    return first_that_works(plans, build, target, failures or Failures())
