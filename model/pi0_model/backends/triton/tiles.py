"""The forms of each operation that start-up tries, the likeliest first.

Every list has one that fits the 99 KiB of shared memory that all GPUs since Ampere have.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from pi0_model.backends.backend import Choice


class Tile(NamedTuple):
    rows: int
    columns: int  # of the output; attention always takes a whole head
    step: int  # along the sum: input columns, or cache slots
    stages: int
    warps: int = 4
    splits: int = 1  # programs that share one sum
    prefetch: bool = False  # its weights, or keys and values, while earlier kernels still run
    tma: bool = False  # a product's operands are fetched by the copy engine, from Hopper on
    tail: int = 0  # the rows of a smaller last tile, in the gated MLP


CUBLAS = "cuBLAS"  # the library's product, with the work after it in its epilogue or in our kernel
UNTILED = "kernel"  # for a kernel that has nothing to tune
_LEAN_QKV = Tile(64, 128, 64, 4, 8)  # the other large tiles spill registers in RoPE
# Two of these fit on a multiprocessor, so one multiplies while the other stores its result.
_PAIRED = Tile(128, 128, 64, 3, tma=True)

Form = Tile | tuple[Tile, Tile] | str
# By operation. "a+b" has a tile for each of two operations that work only together, and "prefetch"
# names the operations that do so.
Candidates = dict[str, Sequence[Any]]


def forms_in(choice: Choice) -> dict[str, Form]:
    """By operation, from the bare tuples of a saved plan."""
    chosen: dict[str, Any] = {}
    for key, value in choice.items():
        if value and key != "prefetch":
            chosen |= dict(zip(key.split("+"), value, strict=True)) if "+" in key else {key: value}
    prefetching = choice.get("prefetch") or ()
    return {op: _form(value, op in prefetching) for op, value in chosen.items()}


def _form(value: Any, prefetch: bool) -> Form:
    if isinstance(value, str):
        return value
    if isinstance(value[0], int):
        return Tile(*value)._replace(prefetch=prefetch)
    first, second = (Tile(*numbers)._replace(prefetch=prefetch) for numbers in value)
    return first, second


def for_vision(batch: int) -> Candidates:
    large, small = Tile(128, 128, 64, 3, 8), Tile(64, 128, 64, 4)
    return {
        "vision_attend": [
            *(Tile(64, 0, 64, 3), Tile(128, 0, 64, 2, 8)),
            *("CUDNN_ATTENTION", "FLASH_ATTENTION"),  # of torch's SDPBackend
        ],
        "vision_qkv": [small, large, _PAIRED],
        "vision_close_branch": [CUBLAS, small._replace(tma=True) if batch == 1 else _PAIRED],
    }


def for_vision_mlp(batch: int) -> Candidates:
    deep = Tile(128, 128, 64, 5, 8, splits=2 if batch == 1 else 1, tma=True)
    return {
        "vision_mlp": [CUBLAS, _PAIRED, Tile(128, 128, 64, 3, 8)],
        "vision_close_mlp": [CUBLAS, deep, Tile(64, 128, 64, 4)],
    }


def for_vision_fp8(batch: int) -> Candidates:
    """A block fixes the first tile's columns and the second's step."""
    large, small = Tile(128, 0, 128, 3, 8), Tile(64, 0, 128, 3)
    deep = Tile(128, 128, 0, 4, 8, splits=2 if batch == 1 else 1)
    narrow = Tile(64, 128, 0, 4)
    return {"vision_mlp+vision_close_mlp": [(large, deep), (large, narrow), (small, narrow)]}


def for_prefix(batch: int) -> Candidates:
    attention = Tile(64, 0, 64, 3) if batch == 1 else Tile(128, 0, 64, 2, 8)
    return {
        "attend": [attention, Tile(64, 0, 32, 2), Tile(64, 0, 16, 2)],
        "project_qkv": [
            Tile(64, 128, 64, 4) if batch == 1 else Tile(128, 128, 64, 3, 8),
            _LEAN_QKV,
            Tile(64, 128, 64, 4, tma=True),
        ],
        "close_branch": [CUBLAS, Tile(128, 128, 64, 5, 8, tma=True)],
        "norm": [UNTILED],
    }


def for_prefix_mlp(batch: int) -> Candidates:
    wide = Tile(128, 256, 64, 4, 8)
    deep = Tile(128, 128, 64, 5, 8) if batch == 1 else wide
    return {
        "gated_mlp": [wide._replace(tma=True, tail=64), _PAIRED, wide, Tile(128, 128, 64, 3, 8)],
        "close_mlp": [CUBLAS, deep._replace(tma=True)],
    }


def for_prefix_fp8(batch: int) -> Candidates:
    """A block fixes the first tile's columns and the second's step."""
    large, small = Tile(128, 0, 128, 4, 8), Tile(64, 0, 64, 4, 8)
    deep, narrow = Tile(128, 128, 0, 5, 8), Tile(64, 128, 0, 4)
    copied = large._replace(tma=True, tail=64)
    pairs = [(copied, closing._replace(tma=True)) for closing in (deep, narrow)]
    return {"gated_mlp+close_mlp": [*pairs, (large, deep), (small, narrow)]}


def for_expert(batch: int) -> Candidates:
    products = ("project_qkv", "gated_mlp", "close_branch", "project")
    attention = ("attend", "close_attention")
    return _for_expert_block(batch) | {
        "embed_actions": [Tile(16, 64, 32, 1)],
        "norm": [UNTILED],
        "euler_step": [UNTILED],
        "prefetch": [None, products, attention, products + attention],
    }


def _for_expert_block(batch: int) -> Candidates:
    """In each list but close_attention's, the first won a sweep on a Hopper GPU."""
    small, splits = Tile(64, 64, 64, 5), max(16 // batch, 1)
    narrow_attention = Tile(32, 0, 32, 2, splits=splits)
    if batch == 1:
        merging = Tile(16, 256, 64, 2, 8)
        return {
            "close_attention": [
                (Tile(32, 0, 128, 1, 8, splits=8), merging),
                (Tile(32, 0, 64, 1, 4, splits=16), Tile(16, 128, 32, 2)),
            ],
            "project_qkv": [Tile(64, 32, 64, 8), Tile(64, 32, 128, 4)],
            "attend": [Tile(32, 0, 128, 1, 8, splits=8), Tile(32, 0, 64, 1, 4, splits=16)],
            "gated_mlp": [Tile(64, 64, 128, 4), small],
            "close_branch": [Tile(64, 32, 128, 5, splits=4), small._replace(splits=8)],
            "project": [Tile(16, 32, 128, 3)],
        }
    if batch == 2:
        wide, closing = small, Tile(64, 64, 128, 4, splits=4)
    elif batch <= 4:
        wide, closing = Tile(64, 128, 64, 4), Tile(128, 64, 64, 5, 8, splits=4)
    else:
        wide, closing = Tile(128, 128, 64, 3, 8), Tile(128, 128, 64, 5, 8, splits=4)
    merging = Tile(32, 256, 32, 3, 8)
    return {
        "close_attention": [
            (Tile(64, 0, 64, 3, splits=splits), merging),
            (narrow_attention, merging),
        ],
        "project_qkv": [wide, _LEAN_QKV],
        "attend": [Tile(64, 0, 64, 3, splits=splits), narrow_attention],
        "gated_mlp": [wide],
        "close_branch": [closing, small._replace(splits=4)],
        "project": [Tile(32, 32, 64, 3)],
    }
