"""A hash of everything that decides a policy's actions, so that robots can tell replicas apart."""

import json
import secrets
from dataclasses import asdict, astuple
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from pi0_model.network.sizes import ModelSizes
from pi0_model.recipe import STATISTICS_FOR, Recipe
from pi0_model.recipe.roles import ROLES, fields_in_use
from pi0_model.transforms.action_tokens import ActionTokenizer
from pi0_model.transforms.normalization import pinned_state
from pi0_model.transforms.tokenizer import Tokenizer

try:
    from xxhash import xxh3_128_digest as _hash
except ImportError:  # a server always has it, but a machine that only times the model may not

    def _hash(data: Any) -> bytes:  # type: ignore[misc]
        """What was not hashed matches nothing else."""
        return secrets.token_bytes(16)


def fingerprint(
    weights_digest: bytes,
    sizes: ModelSizes,
    recipe: Recipe,
    tokenizer: Tokenizer,
    action_tokenizer: ActionTokenizer | None,
) -> str:
    settings = {
        "sizes": asdict(sizes),
        "recipe": _deciding_values(recipe),
        "tokenizer": _hash_tokenizer(tokenizer.content, tokenizer.path.suffix == ".json"),
        "action_tokenizer": action_tokenizer
        and (
            _hash_tokenizer(action_tokenizer.content),
            action_tokenizer.scale,
            action_tokenizer.min_token,
        ),
    }
    return _hash(weights_digest + json.dumps(settings, sort_keys=True).encode()).hex()[:16]


def hash_values(values: Tensor) -> bytes:
    """Of every value. A float32 copy of bfloat16 values hashes as they do."""
    values = values.cpu().flatten()
    if values.dtype != torch.bfloat16:
        values = values.float()
        if _fits_bfloat16(values[:64]) and _fits_bfloat16(values):  # the first check is for speed
            values = values.bfloat16()
    return _hash(values.contiguous().view(torch.uint8).numpy().data)


def _fits_bfloat16(values: Tensor) -> bool:
    return values.bfloat16().float().equal(values)


def _deciding_values(recipe: Recipe) -> dict[str, Any]:
    every = asdict(recipe)
    values = {name: every[name] for name in fields_in_use(recipe) if ROLES[name] == "decides"}
    # Names route frames to slots. Whether a camera is required only refuses.
    values["cameras"] = [
        (key, sorted(aliases)) for key, aliases, _use in map(astuple, recipe.model_cameras)
    ]
    for part in ("state", "action"):
        if statistics := values.get(f"{part}_statistics"):  # the others only give the ranges
            used = STATISTICS_FOR[values[f"{part}_normalization"]]
            values[f"{part}_statistics"] = [statistics[name] for name in used]
    return values | {"pinned_state": pinned_state(recipe)}


@lru_cache(4)  # it stops every other thread, and a live update mostly has a known one
def _hash_tokenizer(content: bytes, is_json: bool = True) -> str:
    if is_json:  # however it is laid out
        # It remembers the padding and truncation of its last call, which we turn off.
        document = json.loads(content) | {"padding": None, "truncation": None}
        content = json.dumps(document, sort_keys=True).encode()
    return _hash(content).hex()
