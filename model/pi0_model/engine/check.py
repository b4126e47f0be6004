"""The start-up check: an engine runs made-up observations, and must agree with the plain path."""

import logging
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from pi0_model.backends.backend import ROUNDING, Tolerance
from pi0_model.engine.buckets import Bucket, Buckets
from pi0_model.engine.comparison import differences, excess
from pi0_model.engine.engine import Engine
from pi0_model.engine.made_up import made_up_input, with_guide
from pi0_model.engine.slices import is_sliced
from pi0_model.engine.workspace import sampler_for
from pi0_model.errors import SetupError
from pi0_model.network.model import Model
from pi0_model.recipe import Recipe
from pi0_model.sampling.passes import Trace
from pi0_model.transforms import ModelInput

log = logging.getLogger(__name__)

_PADDING = 3  # tokens that an observation leaves empty in its bucket, so that masks matter
_TIMED_RUNS = 3


class Case(NamedTuple):
    item: ModelInput
    expected: Trace  # of the plain path


class Check:
    """It runs the plain path once, and then needs the plain weights no more."""

    def __init__(
        self, model: Model, recipe: Recipe, buckets: Buckets, every_bucket: bool, seed: int = 0
    ) -> None:
        """Without `every_bucket`, it compares only the smallest shape, alone and in a pair."""
        self._recipe, self._sizes, self._seed = recipe, model.sizes, seed
        self._buckets = every = buckets.largest_first()
        smallest = every[-1]
        self._compared = [
            b for b in every if every_bucket or (b[1:] == smallest[1:] and b.batch <= 2)
        ]
        # One for each shape, and then enough short ones that no two rows of a batch are alike.
        items = [self._made_up(b.cameras, b.text) for b in self._compared if b.batch == 1]
        spares = range(1, max(self._compared[0].batch, 2))
        items += [self._made_up(smallest.cameras, smallest.text // 2, n) for n in spares]
        sampler = sampler_for(model, recipe)
        self._cases = [Case(item, sampler.trace(item)) for item in items]
        if not all(case.expected.states.isfinite().all() for case in self._cases):
            raise SetupError("the weights give actions that are not finite")

    def cases(self, bucket: Bucket) -> list[Case]:
        """A full batch. The first has the bucket's shape, and the others are smaller."""
        fitting = [
            case
            for case in self._cases
            if len(case.item.images) <= bucket.cameras and len(case.item.tokens) <= bucket.text
        ]
        return fitting[: bucket.batch]

    def warm_and_verify(self, engine: Engine) -> Tolerance:
        """Run every bucket that needs it. Return the largest differences, or raise a SetupError."""
        buckets = self._buckets if engine.plan.fixed_shapes else self._compared
        found = []
        for bucket in with_progress(f"warming up ({engine.plan.name})", buckets):
            if bucket in self._compared:
                found += _verify(engine, self.cases(bucket))
            else:
                with engine.workspace.forced([self._cases[0].expected] * bucket.batch):
                    engine.run([self._made_up(bucket.cameras, bucket.text)] * bucket.batch)
        # Each batch size has its own kernels. Eager code pads only rows of unequal length.
        for bucket in {b.batch: b for b in self._compared}.values():
            if engine.plan.fixed_shapes or bucket.batch > 1:
                _verify_mask(engine, self.cases(bucket))
        engine.finish_warm_up()
        # Once more with another observation: it shows a stale input, and gives the first cost.
        # Beside other engines, no robot would be admitted to correct a cost that a stall inflated.
        for _ in range(_TIMED_RUNS if is_sliced() else 1):
            found += _verify(engine, self._cases[-1:])
        if is_sliced():
            engine.costs.keep_quickest()
        return Tolerance(*map(max, zip(*found, strict=True)))

    def _made_up(self, cameras: int, text: int, number: int = 0) -> ModelInput:
        seed = 1000 * self._seed + number
        return with_guide(made_up_input(self._recipe, self._sizes, cameras, text - _PADDING, seed))


def with_progress(what: str, buckets: Sequence[Bucket]) -> Iterator[Bucket]:
    last_report = 0.0
    for done, bucket in enumerate(buckets):
        if time.monotonic() - last_report > 5:
            last_report = time.monotonic()
            log.info("%s: shape %d of %d", what, done + 1, len(buckets))
        yield bucket


def _verify(engine: Engine, cases: list[Case]) -> list[Tolerance]:
    found = list(map(differences, _trace(engine, cases), (case.expected for case in cases)))
    for row in found:
        if how := excess(row, engine.plan.tolerance(engine.target.dtype)):
            raise SetupError(f"the path '{engine.plan.name}' differs from the plain one {how}")
    return found


def _verify_mask(engine: Engine, cases: list[Case]) -> None:
    """A few tokens of padding move less than rounding does, so compare the path with itself."""
    usual = _trace(engine, cases)
    engine.workspace.padding_token = 1
    changed = _trace(engine, cases)
    engine.workspace.padding_token = 0
    for row in map(differences, changed, usual):
        if how := excess(row, ROUNDING[torch.float32]):
            raise SetupError(f"the path '{engine.plan.name}' differs with its padding {how}")


def _trace(engine: Engine, cases: list[Case]) -> list[Trace]:
    return engine.trace([case.item for case in cases], [case.expected for case in cases])
