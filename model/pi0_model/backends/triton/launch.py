"""The kernels behind the signatures of `network.ops`, given a tile."""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from pi0_model.backends.triton import programs


class Tile(NamedTuple):
    rows: int
    columns: int  # of the output; attention always takes a whole head
    step: int  # along the sum: input columns, or cache slots
    stages: int
    warps: int = 4
    splits: int = 1  # programs that share one sum


def project_qkv(tile: Tile, normed: Tensor, weight: Tensor, rope: Tensor, cache: Tensor) -> Tensor:
    (rows, width), (_, batch, _, head_dim) = normed.shape, cache.shape
    heads = len(weight) // head_dim - 2
    queries = normed.new_empty(rows, heads * head_dim)
    columns = min(tile.columns, head_dim)
    programs.project_qkv[cdiv(rows, tile.rows), len(weight) // columns](
        normed, weight, rope, cache, queries, rows, rows // batch, *cache.stride()[:2],
        width, heads, head_dim, tile.rows, columns, math.gcd(tile.step, width),
        **_options(normed, tile.warps, tile.stages),
    )  # fmt: skip
    return queries


def attend(tile: Tile, queries: Tensor, cache: Tensor, first: Tensor | None, end: Tensor) -> Tensor:
    partials, log_sums = _attend_in_splits(tile, queries, cache, first, end)
    rows, splits, head_dim = partials.shape
    if splits == 1:
        return partials.view_as(queries)
    attended = torch.empty_like(queries)
    programs.merge_attention[(rows,)](
        partials, log_sums, attended, splits, head_dim, next_power_of_2(tile.splits),
        **_options(queries, warps=1),
    )  # fmt: skip
    return attended


def close_attention(
    tiles: tuple[Tile, Tile], queries: Tensor, cache: Tensor, first: Tensor | None, end: Tensor,
    weight: Tensor, residual: Tensor, gate: Tensor | None, scale: Tensor, shift: Tensor | None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    attending, tile = tiles
    attended, log_sums = _attend_in_splits(attending, queries, cache, first, end)
    (rows, width), (_, splits, head_dim) = residual.shape, attended.shape
    heads, columns = queries.shape[1] // head_dim, math.gcd(tile.columns, width)
    partials = residual.new_empty(rows, heads, width)
    programs.merge_and_project[cdiv(rows, tile.rows), width // columns, heads](
        attended, log_sums, weight, partials, rows, splits,
        heads, head_dim, width, next_power_of_2(attending.splits),
        tile.rows, columns, math.gcd(tile.step, head_dim),
        **_options(queries, tile.warps, tile.stages),
    )  # fmt: skip
    return _add_and_norm(partials, residual, gate, scale, shift, queries.dtype)


def _attend_in_splits(
    tile: Tile, queries: Tensor, cache: Tensor, first: Tensor | None, end: Tensor
) -> tuple[Tensor, Tensor]:
    _, batch, slots, head_dim = cache.shape
    tokens, heads = len(queries) // batch, queries.shape[1] // head_dim
    steps = cdiv(slots, tile.splits * tile.step)
    splits, rows = cdiv(slots, steps * tile.step), batch * tokens * heads
    partials = queries.new_empty(rows, splits, head_dim)
    log_sums = queries.new_empty(rows, splits, dtype=torch.float32)
    programs.attend[cdiv(tokens * heads, tile.rows), splits, batch](
        queries, cache, first, end, partials, log_sums, tokens, slots, steps, *cache.stride()[:2],
        heads, head_dim, steps == 1, tile.rows, tile.step,
        **_options(queries, tile.warps, tile.stages),
    )  # fmt: skip
    return partials, log_sums


def gated_mlp(tile: Tile, normed: Tensor, weight: Tensor) -> Tensor:
    (rows, width), mlp_width = normed.shape, len(weight) // 2
    hidden = normed.new_empty(rows, mlp_width)
    columns = math.gcd(tile.columns, len(weight))
    programs.gated_mlp[cdiv(rows, tile.rows), len(weight) // columns](
        normed, weight, hidden, rows, width, mlp_width,
        tile.rows, columns, math.gcd(tile.step, width), **_options(normed, tile.warps, tile.stages),
    )  # fmt: skip
    return hidden


def close_branch(
    tile: Tile,
    branch: Tensor,
    weight: Tensor,
    residual: Tensor,
    gate: Tensor | None,
    scale: Tensor,
    shift: Tensor | None,
) -> tuple[Tensor, Tensor]:
    rows, (width, branch_width) = len(branch), weight.shape
    splits = math.gcd(tile.splits, branch_width // 16)  # a tensor core sums at least 16
    columns = math.gcd(tile.columns, width)
    partials = residual.new_empty(rows, splits, width)
    programs.split_product[cdiv(rows, tile.rows), width // columns, splits](
        branch, weight, partials, rows, branch_width, width, splits,
        tile.rows, columns, math.gcd(tile.step, branch_width // splits),
        **_options(branch, tile.warps, tile.stages),
    )  # fmt: skip
    return _add_and_norm(partials, residual, gate, scale, shift, branch.dtype)


def _add_and_norm(
    partials: Tensor, residual: Tensor, gate: Tensor | None, scale: Tensor, shift: Tensor | None,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    rows, splits, width = partials.shape
    new_residual, normed = torch.empty_like(residual), torch.empty_like(residual, dtype=dtype)
    programs.add_and_norm[(rows,)](
        partials, residual, gate, scale, shift, new_residual, normed,
        width, splits, scale.ndim == 2, **_options(residual, warps=8),
    )  # fmt: skip
    return new_residual, normed


def project(tile: Tile, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    rows, (out_width, width) = x.shape[:-1].numel(), weight.shape
    out, columns = x.new_empty(*x.shape[:-1], out_width), math.gcd(tile.columns, out_width)
    programs.project[cdiv(rows, tile.rows), out_width // columns](
        x, weight, bias, out, rows, width, out_width,
        tile.rows, columns, math.gcd(tile.step, width), **_options(x, tile.warps, tile.stages),
    )  # fmt: skip
    return out


@functools.cache
def can_overlap(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (9, 0)


def _options(like: Tensor, warps: int, stages: int = 1) -> dict[str, Any]:
    overlap = can_overlap(like.device)
    return {"OVERLAP": overlap, "launch_pdl": overlap, "num_warps": warps, "num_stages": stages}
