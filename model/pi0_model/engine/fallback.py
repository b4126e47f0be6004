"""Trying paths in turn, and knowing when the next one needs a new process."""

import gc
import logging
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from pi0_model.backends.backend import Target
from pi0_model.engine.device import broke_device
from pi0_model.engine.engine import Engine
from pi0_model.engine.memory import is_out_of_memory
from pi0_model.engine.plan import Plan
from pi0_model.engine.slices import uninterrupted
from pi0_model.errors import NotEnoughMemoryError, SetupError

log = logging.getLogger(__name__)


class Failures(NamedTuple):
    """The paths that start-up has given up."""

    paths: tuple[str, ...] = ()  # by name, since each policy may have a list of its own
    first_error: str | None = None  # later ones often only follow from it

    def untried(self, plans: Sequence[Plan]) -> list[Plan]:
        return [plan for plan in plans if plan.name not in self.paths]


class DeviceFaultError(SetupError):
    """This process cannot use the GPU again. A new one can go on from `failures`."""

    def __init__(self, failures: Failures) -> None:
        super().__init__(f"the GPU is unusable until the process restarts: {failures.first_error}")
        self.failures = failures


def first_that_works(
    plans: Sequence[Plan],
    build: Callable[[Plan], Engine],
    target: Target,
    failures: Failures,
    is_alone: bool,
) -> Engine:
    """Skips the paths that `failures` names.

    Only an engine that `is_alone` takes a slower path to fit into memory. Among others it would
    take their time as well as their last memory.
    """
    for plan in failures.untried(plans):
        try:
            engine = build(plan)
        except Exception as error:  # no compiler, too little memory, a wrong kernel, ...
            if isinstance(error, NotEnoughMemoryError) or (
                is_out_of_memory(error) and not is_alone
            ):
                raise
            log.debug("the path '%s' failed", plan.name, exc_info=True)
            cause, must_restart = _cause(error, plan, target), broke_device(error, target.device)
        else:
            engine.fallback = None if plan is plans[0] else failures.first_error
            return engine
        failures = Failures((*failures.paths, plan.name), failures.first_error or cause)
        if not failures.untried(plans):
            first = f"; the first error was: {failures.first_error}" if len(plans) > 1 else ""
            hint = "; --no-compile serves without compiling" if plan.compiled else ""
            raise SetupError(f"the engine cannot start: {cause}{first}{hint}")
        log.error("falling back from the path '%s' to a slower one: %s", plan.name, cause)
        if must_restart:
            raise DeviceFaultError(failures)
        gc.collect()  # the failed path's buffers and graphs
        with uninterrupted("freeing"):
            torch.cuda.empty_cache()
    raise SetupError(f"the engine has no path left to try: {failures.first_error}")


def _cause(error: Exception, plan: Plan, target: Target) -> str:
    text = " ".join(str(error).split())[:600]
    if isinstance(error, SetupError):
        return text
    lacking = filter(None, (backend.diagnose(target) for backend in plan.all_backends()))
    return "; ".join([*lacking, f"{type(error).__name__}: {text}"])
