"""A PEFT adapter folder: LoRA factors and wholly trained modules, on top of a base checkpoint."""

import math
import re
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from pi0_model.checkpoint.layout import EMBEDDING, HEAD
from pi0_model.checkpoint.lerobot.config import CONFIG as POLICY_CONFIG
from pi0_model.checkpoint.safetensors_file import (
    has_weights,
    list_tensors,
    list_weights,
    our_name,
)
from pi0_model.checkpoint.sources import locate as sources
from pi0_model.checkpoint.sources.remote import HUB_ID
from pi0_model.checkpoint.stored import LowRank, Piece, StoredTensor
from pi0_model.errors import SetupError
from pi0_model.typed_json import convert, read_object

CONFIG = "adapter_config.json"

_FACTOR = re.compile(r"(?P<module>.+)\.lora_(?P<embedding>embedding_)?A(\.weight)?")
# Read below, plain from the tensors themselves, or only for training.
_ACCOUNTED_FOR = re.compile(
    r"peft_(type|version)|base_model_name_or_path|revision|r|lora_alpha|use_rslora"
    r"|(alpha|rank|layers)_pattern|(target|exclude)_modules|modules_to_save|layers_to_transform"
    r"|bias|init_lora_weights|auto_mapping|task_type|inference_mode|lora_dropout|eva_config"
    r"|megatron_core|qalora_group_size|runtime_config"
)
_LEAVE_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")  # ways to initialise


def is_adapter(folder: Path) -> bool:
    """A Hub repository keeps an adapter's files when a full fine-tune is pushed over them."""
    if not (folder / CONFIG).exists():
        return False
    return (
        not has_weights(folder) or read_object(folder / POLICY_CONFIG).get("use_peft") is not False
    )


def adapted_tensors(
    folder: Path, given_base: str | Path | None, bucket_credentials: str
) -> list[StoredTensor]:
    config = read_object(folder / CONFIG)
    _refuse_unimplemented(config)
    adapter = {
        our_name(tensor.name.removeprefix("base_model.model.").replace(".base_layer.", ".")): tensor
        for tensor in list_tensors(folder / "adapter_model.safetensors")
    }
    if not adapter:
        raise SetupError(f"{folder / 'adapter_model.safetensors'} holds no tensor")
    base = list_weights(_find_base(folder, config, given_base, bucket_credentials))
    places = {our_name(tensor.name): index for index, tensor in enumerate(base)}
    # A tied base keeps one of its two tables, and LeRobot loads that into both.
    for name, other in ((EMBEDDING, HEAD), (HEAD, EMBEDDING)):
        if name not in places and other in places:
            places[name] = len(base)
            base.append(replace(base[places[other]], name=name))

    def base_of(name: str, tensor: StoredTensor, shape: tuple[int, ...]) -> StoredTensor:
        found = base[places[name]] if name in places else None
        if found is None or (found.shape[:1], math.prod(found.shape)) != (
            shape[:1],
            math.prod(shape),
        ):
            raise SetupError(f"the adapter's tensor {tensor.name} fits no tensor of its base")
        return found

    pairs = [
        (match, adapter.pop(name), adapter.pop(second))
        for name in list(adapter)
        if (match := _FACTOR.fullmatch(name))
        and (second := re.sub(r"A(\.weight)?$", r"B\1", name)) in adapter
    ]
    for name, tensor in adapter.items():
        replaced = base_of(name, tensor, tensor.shape)
        base[places[name]] = replace(tensor, name=replaced.name)
    for match, a, b in pairs:
        if min(len(a.shape), len(b.shape)) < 2 or not 0 < a.shape[0] == b.shape[1]:
            raise SetupError(f"the adapter's tensors {a.name} and {b.name} differ in rank")
        name, shape = f"{match['module']}.weight", (b.shape[0], math.prod(a.shape[1:]))
        transposed = bool(match["embedding"])
        weight = base_of(name, a, shape[::-1] if transposed else shape)
        whole = cache(partial(_read_update, a, b, _scale(config, a), transposed))
        pieces = (p._replace(lora=partial(_update_for, p, whole)) for p in weight.pieces)
        base[places[name]] = replace(weight, pieces=tuple(pieces))
    return base


def _read_update(a: StoredTensor, b: StoredTensor, scale: float, transposed: bool) -> LowRank:
    down, up = (torch.cat([p.read() for p in factor.pieces]).flatten(1) for factor in (a, b))
    return LowRank(down.T, up.T, scale) if transposed else LowRank(up, down, scale)


def _update_for(piece: Piece, whole: Callable[[], LowRank]) -> LowRank:
    left, right, scale = whole()
    return LowRank(piece.place(left), right, scale)  # a piece is some of the weight's rows


def _scale(config: dict[str, Any], a: StoredTensor) -> float:
    module = a.name.removeprefix("base_model.model.").rpartition(".lora_")[0]
    alphas = convert(
        config.get("alpha_pattern") or {}, dict[str, float], f"{CONFIG}: alpha_pattern"
    )
    try:
        named = [v for key, v in alphas.items() if re.fullmatch(rf"(.*\.)?({key})", module)]
    except re.error as error:
        raise SetupError(f"{CONFIG}: alpha_pattern has a bad pattern: {error}") from error
    alpha: float = (
        named[0] if named else convert(config.get("lora_alpha"), float, f"{CONFIG}: lora_alpha")
    )
    return alpha / (math.sqrt(a.shape[0]) if config.get("use_rslora") else a.shape[0])


def _refuse_unimplemented(config: dict[str, Any]) -> None:
    if config.get("peft_type") != "LORA":
        raise SetupError(f"{CONFIG} has peft_type {config.get('peft_type')!r}; only LORA is read")
    options = [key for key, value in config.items() if value and not _ACCOUNTED_FOR.fullmatch(key)]
    if config.get("init_lora_weights", True) not in _LEAVE_THE_BASE:
        options.append("init_lora_weights")
    if options:
        raise SetupError(
            f"{CONFIG} sets {options[0]!r} in a way that pi0-serve does not implement; merge the "
            "adapter into its base with PEFT, and serve that"
        )


def _find_base(
    folder: Path, config: dict[str, Any], given: str | Path | None, bucket_credentials: str
) -> Path:
    named: str = convert(config.get("base_model_name_or_path") or "", str, f"{CONFIG}: base model")
    if given:
        *above, base = sources.locate(given, bucket_credentials)
        trained_on_live = above and Path(named).name == sources.LIVE
        return above[-1] / sources.LIVE if trained_on_live else base
    remedy = f"this adapter's base was {named!r} in training; pass it as --base-checkpoint"
    # A relative path started from where training ran, which is usually above its output.
    starts = (Path.cwd(), *folder.absolute().parents) if named else ()
    places = {(start / named).resolve() for start in starts}
    found = sorted(p for p in places if has_weights(p))
    if len(found) > 1:
        raise SetupError(f"{remedy}: it could be {' or '.join(map(str, found))}")
    if found and "last" in Path(named).parts and _saved_at(found[0]) > _saved_at(folder):
        raise SetupError(f"{remedy}: 'last' now leads to {found[0]}, which is newer than it")
    if found:
        return found[0]
    if not HUB_ID.fullmatch(named):
        raise SetupError(remedy)
    try:
        revision = config.get("revision")
        return sources.find_checkpoint(f"{named}@{revision}" if revision else named)
    except SetupError as error:
        raise SetupError(f"{remedy} ({error})") from error


def _saved_at(folder: Path) -> float:
    return max((file.stat().st_mtime for file in folder.glob("*.safetensors")), default=0)
