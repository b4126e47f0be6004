"""How each stage is computed, as plain data."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import torch

from pi0_model.backends.backend import STAGES, Backend, Choice, Stage, Target, Tolerance
from pi0_model.backends.registry import BACKENDS
from pi0_model.engine.buckets import Bucket
from pi0_model.engine.slices import pausing
from pi0_model.errors import SetupError
from pi0_model.network.ops import PLAIN, Ops


@dataclass(frozen=True)
class Tuned:
    """What tuning chose among one backend's candidates."""

    stage: Stage
    batch: int
    backend: str
    choice: Choice
    # All that it tried, with the stage's milliseconds: infinity for one that was dropped.
    trials: tuple[tuple[Choice, float], ...] = field(default=(), compare=False)


@dataclass(frozen=True)
class Plan:
    name: str
    backends: Mapping[Stage, tuple[str, ...]]  # by name, lowest first; with none, it is plain
    graphs: bool = False  # each stage is captured as a CUDA graph
    tuned: tuple[Tuned, ...] = ()
    slow_buckets: tuple[Bucket, ...] = ()  # see `Buckets.slow`

    @property
    def compiled(self) -> bool:
        return any(backend.compiles for backend in self.all_backends())

    @property
    def fixed_shapes(self) -> bool:
        """If so, requests are padded to buckets, and every bucket needs a warm-up."""
        return self.compiled or self.graphs

    def all_backends(self) -> list[Backend]:
        names = dict.fromkeys(name for names in self.backends.values() for name in names)
        return [BACKENDS[name] for name in names]

    def tolerance(self, dtype: torch.dtype) -> Tolerance:
        """The loosest of its backends'."""
        stated = [backend.tolerance(dtype) for backend in self.all_backends() or [Backend()]]
        return Tolerance(*map(max, zip(*stated, strict=True)))

    def choice(self, stage: Stage, batch: int, backend: str) -> Choice | None:
        choices = {(t.stage, t.batch, t.backend): t.choice for t in self.tuned}
        return choices.get((stage, batch, backend))

    def ops(self, target: Target, stage: Stage, batch: int) -> Ops:
        ops = PLAIN
        for name in self.backends.get(stage, ()):
            ops = BACKENDS[name].ops(ops, target, self.choice(stage, batch, name) or {})
        return pausing(ops)

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> "Plan":
        try:
            fields = json.loads(text, object_hook=lambda d: {k: _tuples(v) for k, v in d.items()})
            plan = cls(**fields | {"tuned": tuple(Tuned(**t) for t in fields["tuned"])})
            plan.all_backends()
            if unknown := plan.backends.keys() - STAGES:
                raise KeyError(*unknown)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise SetupError(f"not a plan that this version can run: {error!r}") from error
        return plan


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value
