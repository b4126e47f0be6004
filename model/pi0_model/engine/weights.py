"""The engine's own weights, in the form that a plan's backends take."""

import ctypes
import gc
import operator
from collections.abc import Callable

import torch
from torch import nn

from pi0_model.backends.backend import Backend, Stage, Target
from pi0_model.backends.registry import BACKENDS
from pi0_model.engine.plan import Plan
from pi0_model.network.model import Model, Pi0Fast

_TOWERS: dict[Stage, str] = {"vision": "vision", "prefix": "language", "denoise": "expert"}
_trim_heap = getattr(ctypes.CDLL(None), "malloc_trim", lambda _: None)  # glibc only

_Conversions = list[tuple[str, Backend]]  # each a tower, and the backend that converts it


class Weights:
    """Holds one copy at a time, since a full-size model may not fit twice.

    Converting a matrix frees the plain one. A plan that needs another form loads them again.
    """

    def __init__(self, load: Callable[[], Model]) -> None:
        self._load = load
        self._model = model = load()
        self._conversions: _Conversions | None = []  # None while they are half done
        self.target = Target(model.sizes, model.embedding.device, model.embedding.dtype)

    def plain(self) -> Model:
        return self._converted([])

    def for_plan(self, plan: Plan) -> Model:
        return self._converted(
            [
                (_TOWERS[stage], BACKENDS[name])
                for stage, names in plan.backends.items()
                for name in names
                if BACKENDS[name].converts_weights
            ]
        )

    def _converted(self, conversions: _Conversions) -> Model:
        if conversions != self._conversions:
            is_plain, self._conversions = self._conversions == [], None
            if not is_plain:
                del self._model
                gc.collect()
                self._model = self._load()
            for tower, backend in conversions:
                _convert(self._model, tower, backend)
            self._conversions = conversions
        return self._model


def _convert(model: Model, tower: str, backend: Backend) -> None:
    for name, layer in model.named_modules():
        if name.startswith(f"{tower}.blocks.") and isinstance(layer, nn.Linear):
            if layer.bias is not None:
                layer.register_parameter(
                    "bias", nn.Parameter(backend.bias(name, layer.bias), False)
                )
            converted = backend.weight(name, layer.weight)
            if converted is not layer.weight:
                del layer.weight
                vars(layer)["weight"] = converted  # a module refuses what is not a parameter
                _trim_heap(0)  # freed weights would otherwise stay resident: 1 GiB at full size
    if tower == "language" and isinstance(model, Pi0Fast):
        plain = model.embedding if model.head is None else model.head
        if (converted := backend.weight("head", plain)) is not plain:
            del model.head
            vars(model)["head"] = converted


@torch.no_grad()
def frozen_copy(model: Model) -> Model:
    """With any LoRA updates merged, and no gradients."""
    with torch.device("meta"):
        copy: Model = type(model)(model.sizes)
    values = {name: operator.attrgetter(name)(model).clone() for name in copy.state_dict()}
    copy.load_state_dict(values, assign=True)
    return copy.requires_grad_(False).eval()
