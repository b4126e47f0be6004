"""The tiles that start-up tries. In each list the first won a sweep on a Hopper GPU (but for
close_attention, which has had none), and the last fits the 99 KiB of shared memory that every
GPU since Ampere has."""

from typing import Any

from pi0_model.backends.triton.launch import Tile

Tiling = Tile | tuple[Tile, Tile]
Candidates = dict[str, list[Tiling]]


def tiling_from(numbers: tuple[Any, ...]) -> Tiling:
    """From the bare tuples of a saved plan."""
    if isinstance(numbers[0], int):
        return Tile(*numbers)
    return Tile(*numbers[0]), Tile(*numbers[1])


def for_expert(batch: int) -> Candidates:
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
        "project_qkv": [wide],
        "attend": [Tile(64, 0, 64, 3, splits=splits), narrow_attention],
        "gated_mlp": [wide],
        "close_branch": [closing, small._replace(splits=4)],
        "project": [Tile(32, 32, 64, 3)],
    }


def for_prefix(batch: int) -> Candidates:
    attention = Tile(64, 0, 64, 3) if batch == 1 else Tile(128, 0, 64, 2, 8)
    return {
        "attend": [attention, Tile(64, 0, 32, 2)],
        "project_qkv": [Tile(64, 128, 64, 4) if batch == 1 else Tile(128, 128, 64, 3, 8)],
    }
