"""Weights saved from PyTorch, under the names of any LeRobot or transformers version."""

import json
import math
import re
from collections.abc import Iterable
from functools import partial
from operator import itemgetter
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from pi0_model.checkpoint.layout import EMBEDDING, HEAD
from pi0_model.checkpoint.stored import FileVersion, Piece, StoredTensor, row_spans
from pi0_model.errors import SetupError
from pi0_model.network.sizes import PolicyKind
from pi0_model.typed_json import convert, read_object

WEIGHTS, SHARD_INDEX = "model.safetensors", "model.safetensors.index.json"

_DTYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
# RLinf's critic and exploration noise, which only its training uses.
_ONLY_FOR_TRAINING = re.compile(r"(model\.)?(value|noise)_head\.")
_PALIGEMMA = r"paligemma_with_expert\.paligemma\.(model\.)?"
_RENAMES = (
    (r"model\.", ""),
    (_PALIGEMMA + r"vision_tower\.(vision_model\.)?(embeddings\.|encoder\.)?", "vision."),
    (_PALIGEMMA + r"multi_modal_projector\.linear\.", "projector."),
    (_PALIGEMMA + r"(language_model\.)?lm_head\.", "language.lm_head."),
    (_PALIGEMMA + r"language_model\.(model\.)?", "language."),
    (r"paligemma_with_expert\.gemma_expert\.(model\.)?", "expert."),
    (r"action_time_mlp_", "time_mlp_"),
)
# π0's own tensors, which conversions from openpi leave in a π0.5 file without the `model.` prefix.
_LEFT_IN_PI05 = re.compile(r"state_proj\.(weight|bias)|expert\.(.*layer)?norm\.weight")


def has_weights(folder: Path) -> bool:
    return (folder / WEIGHTS).is_file() or (folder / SHARD_INDEX).is_file()


def list_weights(folder: Path) -> list[StoredTensor]:
    """From the folder's one weights file, or else from its shards."""
    index = folder / SHARD_INDEX
    if (folder / WEIGHTS).exists() or not index.exists():
        return list_tensors(folder / WEIGHTS)
    shards = convert(read_object(index).get("weight_map"), dict[str, str], f"{index}: weight_map")
    names = sorted(set(shards.values()))
    if outside := [name for name in names if Path(name).is_absolute() or ".." in Path(name).parts]:
        raise SetupError(f"{index} names the shard {outside[0]!r}, which is outside its folder")
    return [tensor for name in names for tensor in list_tensors(folder / name)]


def list_tensors(path: Path) -> list[StoredTensor]:
    version = FileVersion(path)
    try:
        safe_open(path, "pt")  # checks the header, but does not tell where each tensor lies
        with path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            data_start = file.tell()
    except FileNotFoundError:
        raise _missing(path) from None
    except (OSError, ValueError, SafetensorError) as error:
        raise SetupError(
            f"{path} is cut short, unreadable or a Git LFS pointer ({error}); download it again"
        ) from error
    tensors = []
    for name, entry in sorted(header.items()):
        if name == "__metadata__" or _ONLY_FOR_TRAINING.match(name):
            continue
        if (dtype := _DTYPES.get(entry["dtype"])) is None:
            raise SetupError(f"tensor {name} is {entry['dtype']}; quantised files are not read")
        shape, start = tuple(entry["shape"]), data_start + entry["data_offsets"][0]
        read = partial(_read_rows, path, version, start, shape, dtype)
        spans = row_spans(slice(0, sum(shape[:1])), math.prod(shape[1:]))
        pieces = tuple(Piece(partial(read, rows), itemgetter(rows)) for rows in spans)
        tensors.append(StoredTensor(name, shape, pieces, dtype == torch.bfloat16))
    return tensors


def _missing(path: Path) -> SetupError:
    if (path.parent / "pytorch_model_fsdp_0").is_dir():
        return SetupError(
            f"{path.parent} holds LeRobot's sharded training format, and no {path.name}. Convert "
            f"it first: lerobot-convert-dcp --checkpoint_dir={path.parent.parent}"
        )
    return SetupError(f"the weights file {path} is missing")


def _read_rows(
    path: Path,
    version: FileVersion,
    start: int,
    shape: tuple[int, ...],
    dtype: torch.dtype,
    rows: slice,
) -> Tensor:
    """Not through a memory map, which kills the process if the file is cut short meanwhile."""
    values = torch.empty(rows.stop - rows.start, *shape[1:], dtype=dtype)
    try:
        with path.open("rb") as file:
            file.seek(start + rows.start * values[0].nbytes)
            file.readinto(values.view(torch.uint8).numpy().data)
    finally:
        version.check()
    return values


def our_name(name: str) -> str:
    for pattern, replacement in _RENAMES:
        name = re.sub(f"^{pattern}", replacement, name)
    return name


def in_our_layout(stored: Iterable[StoredTensor], kind: PolicyKind) -> dict[str, StoredTensor]:
    tensors: dict[str, StoredTensor] = {}
    for tensor in stored:
        name = our_name(tensor.name)
        if (
            kind == "pi05"
            and not tensor.name.startswith("model.")
            and _LEFT_IN_PI05.fullmatch(name)
        ):
            continue
        if (first := tensors.setdefault(name, tensor)) is not tensor:
            raise SetupError(f"tensors {first.name} and {tensor.name} are the same parameter")
    # Flow models use neither head, but a file with tied weights may keep only the head.
    tensors.pop("expert.lm_head.weight", None)
    if HEAD in tensors and (kind != "pi0_fast" or EMBEDDING not in tensors):
        tensors.setdefault(EMBEDDING, tensors.pop(HEAD))
    return tensors
