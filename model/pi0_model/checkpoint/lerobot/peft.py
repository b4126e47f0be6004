"""A PEFT adapter folder: LoRA factors and wholly trained modules, on top of a base checkpoint."""

import math
import re
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from pi0_model.checkpoint.layout import EMBEDDING, HEAD
from pi0_model.checkpoint.safetensors_file import list_tensors, our_name
from pi0_model.checkpoint.sources import locate as sources
from pi0_model.checkpoint.stored import Extras, Piece, StoredTensor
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


def adapted_tensors(folder: Path, extras: Extras) -> list[StoredTensor]:
    config = read_object(folder / CONFIG)
    _refuse_unimplemented(config)
    adapter = {
        our_name(tensor.name.removeprefix("base_model.model.").replace(".base_layer.", ".")): tensor
        for tensor in list_tensors(folder / "adapter_model.safetensors")
    }
    if not adapter:
        raise SetupError(f"{folder / 'adapter_model.safetensors'} holds no tensor")
    base = list_tensors(_find_base(folder, config, extras) / "model.safetensors")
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
        read = partial(_merged, weight, a, b, _scale(config, a), transposed)
        base[places[name]] = replace(weight, pieces=(Piece(read),))
    return base


def _merged(
    weight: StoredTensor, a: StoredTensor, b: StoredTensor, scale: float, transposed: bool
) -> Tensor:
    values, down, up = (tensor.pieces[0].read().float() for tensor in (weight, a, b))
    update = up.flatten(1) @ down.flatten(1)
    return values.add((update.T if transposed else update).reshape_as(values), alpha=scale)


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


def _find_base(folder: Path, config: dict[str, Any], extras: Extras) -> Path:
    if extras.base_checkpoint:
        return sources.find_checkpoint(extras.base_checkpoint, extras.bucket_credentials)
    named: str = convert(config.get("base_model_name_or_path") or "", str, f"{CONFIG}: base model")
    remedy = f"this adapter's base was {named!r} in training; pass it as --base-checkpoint"
    # A relative path started from where training ran, which is usually above its output.
    starts = (Path.cwd(), *folder.absolute().parents) if named else ()
    found = sorted(
        {(s / named).resolve() for s in starts if (s / named / "model.safetensors").is_file()}
    )
    if len(found) > 1:
        raise SetupError(f"{remedy}: it could be {' or '.join(map(str, found))}")
    if found:
        return found[0]
    if not sources.HUB_ID.fullmatch(named):
        raise SetupError(remedy)
    try:
        revision = config.get("revision")
        return sources.find_checkpoint(f"{named}@{revision}" if revision else named)
    except SetupError as error:
        raise SetupError(f"{remedy} ({error})") from error
