"""An engine's weights, in the form that a plan's backends take."""

import gc
import operator
import re
from collections.abc import Callable, Hashable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from pi0_model.backends.backend import Backend, Stage, Target
from pi0_model.backends.registry import BACKENDS
from pi0_model.checkpoint.store import Share, TensorStore
from pi0_model.checkpoint.weights import empty_model
from pi0_model.engine.memory import trim_heap
from pi0_model.engine.plan import Plan
from pi0_model.engine.slices import pause
from pi0_model.network.model import Model

_STAGES: dict[str, Stage] = {"vision": "vision", "language": "prefix", "expert": "denoise"}
_IN_A_BLOCK = re.compile(r"(vision|language|expert)\.blocks\.\d+\.\w+\.(weight|bias)")
_UPLOAD_VALUES = 2**24  # a few milliseconds

_Backends = tuple[Backend, ...]  # those that convert a parameter, in order
# Given a parameter's name, its values, and a key that only equal values have.
Take = Callable[[str, Tensor, Hashable], None]


class Source(NamedTuple):
    """Where the plain weights come from."""

    target: Target
    read: Callable[[Take], None]  # it may be called again
    check_memory: Callable[[], None] = lambda: None


class _Held(NamedTuple):
    content: Hashable
    backends: _Backends  # none while it is plain
    share: Share


class Weights:
    """Holds each parameter in one form at a time, since a full-size model may not fit twice.

    What the store has already is taken from there. Converting a matrix frees the plain one, so a
    plan that needs another form reads the source again.
    """

    def __init__(
        self, source: Source | Callable[[], Model], store: TensorStore | None = None
    ) -> None:
        self._source = source if isinstance(source, Source) else _handed_over(source)
        self._store = store or TensorStore()
        self._held: dict[str, _Held] = {}
        self.target = self._source.target

    def plain(self, next_plan: Plan | None = None) -> Model:
        """For the plain path.

        A matrix that the store has only in the form of `next_plan` is not held a second time.
        Each use recovers it from that form.
        """
        self._hold_plain_or_in_form(next_plan or Plan("plain", {}))
        model = empty_model(self.target.sizes)
        for name, held in self._held.items():
            if not _is_block_matrix(name):
                _put(model, name, held.share.value)
        for name in filter(_is_block_matrix, self._held):
            path = name.removesuffix(".weight")
            shape = model.get_parameter(name).shape
            matrix = partial(_plain_matrix, path, self._held[name], shape, self.target.dtype)
            model.set_submodule(path, _LayerOnDemand(matrix, model.get_submodule(path).bias))
        return model

    def for_plan(self, plan: Plan) -> Model:
        self._hold_plain_or_in_form(plan)
        model = empty_model(self.target.sizes)
        for name in self._held:
            if (backends := _converting(plan, name)) != self._held[name].backends:
                self._convert(name, backends)
            _put(model, name, self._held[name].share.value)
        vars(model)["shares"] = [held.share for held in self._held.values()]
        return model

    def _hold_plain_or_in_form(self, plan: Plan) -> None:
        if self._held:
            if all(h.backends in ((), _converting(plan, n)) for n, h in self._held.items()):
                return
            self._held = {}
            gc.collect()
        held: dict[str, _Held] = {}

        def take(name: str, values: Tensor, content: Hashable) -> None:
            backends = _converting(plan, name) if _is_block_matrix(name) else ()
            held[name] = self._find(name, content, ()) or (
                self._find(name, content, backends)
                or self._add(name, content, (), _on_device(values, self.target.device))
            )

        self._source.read(take)
        if self.target.sizes.kind == "pi0_fast":
            held.setdefault("head", held["embedding"])
        self._held = held

    def _convert(self, name: str, backends: _Backends) -> None:
        content, _, plain = self._held[name]
        if not (converted := self._find(name, content, backends)):
            pause()
            self._source.check_memory()
            layer, value = name.rpartition(".")[0] or name, plain.value
            for backend in backends:
                value = (backend.bias if name.endswith(".bias") else backend.weight)(layer, value)
            if value is plain.value:
                return
            converted = self._add(name, content, backends, value)
        self._held[name] = converted
        del plain
        trim_heap()

    def _find(self, name: str, content: Hashable, backends: _Backends) -> _Held | None:
        share = self._store.find(self._key(name, content, backends))
        return _Held(content, backends, share) if share else None

    def _add(self, name: str, content: Hashable, backends: _Backends, value: object) -> _Held:
        return _Held(content, backends, self._store.add(self._key(name, content, backends), value))

    def _key(self, name: str, content: Hashable, backends: _Backends) -> Hashable:
        # A backend may convert one layer differently from another.
        return content, self.target.device, *((type(backend), name) for backend in backends)


class _LayerOnDemand(nn.Module):
    """In place of a linear layer, whose matrix exists only while it is used."""

    def __init__(self, matrix: Callable[[], Tensor], bias: object) -> None:
        super().__init__()
        self._matrix, self.bias = matrix, bias

    @property
    def weight(self) -> Tensor:
        pause()  # the plain path takes no operations that could pause instead
        return self._matrix()


def _plain_matrix(layer: str, held: _Held, shape: torch.Size, dtype: torch.dtype) -> Tensor:
    matrix = held.share.value
    for backend in reversed(held.backends):
        matrix = backend.plain_weight(layer, matrix)
    rows, columns = shape
    unpadded: Tensor = matrix[:rows, :columns].to(dtype).contiguous()
    return unpadded


def _is_block_matrix(name: str) -> bool:
    return bool(_IN_A_BLOCK.fullmatch(name)) and name.endswith(".weight")


def _converting(plan: Plan, name: str) -> _Backends:
    if name != "head" and not _IN_A_BLOCK.fullmatch(name):
        return ()
    stage = "prefix" if name == "head" else _STAGES[name.partition(".")[0]]
    return tuple(BACKENDS[n] for n in plan.backends.get(stage, ()) if BACKENDS[n].converts_weights)


def _on_device(values: Tensor, device: torch.device) -> nn.Parameter:
    if values.device != device:
        pause()
        on_host, values = values, torch.empty_like(values, device=device)
        for start in range(0, values.numel(), _UPLOAD_VALUES):
            piece = slice(start, start + _UPLOAD_VALUES)
            values.view(-1)[piece].copy_(on_host.view(-1)[piece])
            pause()
    return nn.Parameter(values, requires_grad=False)


def _put(model: Model, name: str, value: object) -> None:
    path, _, attribute = name.rpartition(".")
    owner = model.get_submodule(path)
    delattr(owner, attribute)  # a parameter's place takes nothing else
    setattr(owner, attribute, value)


def _handed_over(load: Callable[[], Model]) -> Source:
    unread = [load()]
    target = Target(unread[0].sizes, unread[0].embedding.device, unread[0].embedding.dtype)

    def read(take: Take) -> None:
        model = unread.pop() if unread else load()
        for name in empty_model(target.sizes).state_dict():
            take(name, operator.attrgetter(name)(model).detach(), name)

    return Source(target, read)


@torch.no_grad()
def frozen_copy(model: Model) -> Model:
    """With any LoRA updates merged, and no gradients."""
    copy = empty_model(model.sizes)
    values = {name: operator.attrgetter(name)(model).clone() for name in copy.state_dict()}
    copy.load_state_dict(values, assign=True)
    return copy
