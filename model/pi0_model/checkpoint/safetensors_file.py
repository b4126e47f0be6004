"""Weights saved from PyTorch, under the names of any LeRobot or transformers version."""

import re
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from pi0_model.checkpoint.layout import EMBEDDING, HEAD
from pi0_model.checkpoint.stored import Piece, StoredTensor
from pi0_model.errors import SetupError
from pi0_model.network.sizes import PolicyKind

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


def list_tensors(path: Path) -> list[StoredTensor]:
    try:
        version, file = _version(path), safe_open(path, "pt")
    except FileNotFoundError:
        raise SetupError(f"the weights file {path} is missing") from None
    except (OSError, SafetensorError) as error:
        raise SetupError(
            f"{path} is cut short, unreadable or a Git LFS pointer ({error}); download it again"
        ) from error
    tensors = []
    for name in file.keys():  # noqa: SIM118 (not iterable)
        header = file.get_slice(name)
        if header.get_dtype() not in ("F64", "F32", "F16", "BF16"):
            raise SetupError(f"tensor {name} is {header.get_dtype()}; quantised files are not read")
        whole = Piece(partial(_read, path, version, name))
        shape, is_bfloat16 = tuple(header.get_shape()), header.get_dtype() == "BF16"
        tensors.append(StoredTensor(name, shape, (whole,), is_bfloat16))
    return tensors


def _version(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def _read(path: Path, version: tuple[int, int], name: str) -> Tensor:
    # Mapped anew for each tensor, so that its pages leave memory with it.
    tensor: Tensor = safe_open(path, "pt").get_tensor(name)
    if _version(path) != version:
        raise SetupError(f"{path} changed while it was being read; start again")
    return tensor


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
