"""The tiles that start-up tries, likeliest first. They come from sweeps on an H100."""

from triton.runtime.errors import OutOfResources

from pi0_model.kernels.launch import Tile
from pi0_model.network.sizes import GemmaSizes

DOES_NOT_FIT = OutOfResources


def supports(sizes: GemmaSizes) -> bool:
    powers_of_two = all(
        size >= 16 and size.bit_count() == 1 for size in (sizes.width, sizes.head_dim)
    )
    return powers_of_two and sizes.mlp_width % 16 == 0


def for_expert(batch: int) -> dict[str, list[Tile]]:
    return {
        "project_qkv": [Tile(64, 32, 128, 4)],
        "attend": [Tile(64, 0, 64, 2, splits=max(16 // batch, 1))],
        "gated_mlp": [Tile(64, 64, 128, 4)],
        "close_branch": [Tile(64, 64, 64, 4, splits=max(8 // batch, 1))],
    }


def for_prefix(batch: int) -> dict[str, list[Tile]]:
    return {"attend": [Tile(64, 0, 64, 3)]}
