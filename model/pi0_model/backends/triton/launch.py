"""The kernels behind the signatures of `network.ops`. Each first takes its form, from `tiles`."""

import functools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from triton import cdiv, next_power_of_2
from triton.tools.tensor_descriptor import TensorDescriptor

from pi0_model.backends import fp8
from pi0_model.backends.fp8 import Scaled
from pi0_model.backends.triton.programs import attention, products, rowwise
from pi0_model.backends.triton.tiles import Tile
from pi0_model.network import ops

Matrix = Tensor | Scaled
_LEAST_STEP = 16  # a tensor core sums at least this many


def project_qkv(tile: Tile, normed: Tensor, weight: Tensor, rope: Tensor, cache: Tensor) -> Tensor:
    (rows, width), (_, batch, _, head_dim) = normed.shape, cache.shape
    heads = len(weight) // head_dim - 2
    queries = normed.new_empty(rows, heads * head_dim)
    tile = tile._replace(columns=min(tile.columns, head_dim), step=math.gcd(tile.step, width))
    products.project_qkv[cdiv(rows, tile.rows), len(weight) // tile.columns](
        _read(normed, tile.rows, tile), _read_in_two_runs(weight, head_dim // 2, tile),
        rope, cache, queries, rows, rows // batch, *cache.stride()[:2], width, heads, head_dim,
        **_product_options(normed, tile),
    )  # fmt: skip
    return queries


def attend(tile: Tile, queries: Tensor, cache: Tensor, first: Tensor | None, end: Tensor) -> Tensor:
    partials, log_sums = _attend_in_splits(tile, queries, cache, first, end)
    rows, splits, head_dim = partials.shape
    if splits == 1:
        return partials.view_as(queries)
    attended = torch.empty_like(queries)
    attention.merge_attention[(rows,)](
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
    attention.merge_and_project[cdiv(rows, tile.rows), width // columns, heads](
        attended, log_sums, weight, partials, rows, splits,
        heads, head_dim, width, next_power_of_2(attending.splits),
        tile.rows, columns, math.gcd(tile.step, head_dim), **_tile_options(queries, tile),
    )  # fmt: skip
    return _add_and_norm(partials, residual, scale, shift, queries.dtype, gate=gate)


def _attend_in_splits(
    tile: Tile, queries: Tensor, cache: Tensor, first: Tensor | None, end: Tensor
) -> tuple[Tensor, Tensor]:
    _, batch, slots, head_dim = cache.shape
    tokens, heads = len(queries) // batch, queries.shape[1] // head_dim
    steps = cdiv(slots, tile.splits * tile.step)
    splits, rows = cdiv(slots, steps * tile.step), batch * tokens * heads
    partials = queries.new_empty(rows, splits, head_dim)
    log_sums = queries.new_empty(rows, splits, dtype=torch.float32)
    attention.attend[cdiv(tokens * heads, tile.rows), splits, batch](
        queries, cache, first, end, partials, log_sums, tokens, slots, steps, *cache.stride()[:2],
        heads, head_dim, steps == 1, tile.rows, tile.step, **_tile_options(queries, tile),
    )  # fmt: skip
    return partials, log_sums


def gated_mlp(tile: Tile, normed: Tensor, weight: Matrix) -> Matrix:
    (rows, width), mlp_width = normed.shape, weight.shape[0] // 2
    given, hidden, columns = _input_and_output(normed, weight, mlp_width, tile.columns // 2)
    tile = tile._replace(columns=2 * columns, step=math.gcd(tile.step, width))
    (x, x_scales), (matrix, matrix_scales) = _parts(given), _parts(weight)
    tail = _read(x, tile.tail, tile) if tile.tail else None
    products.gated_mlp[cdiv(rows, tile.rows), mlp_width // columns](
        _read(x, tile.rows, tile), tail, x_scales, _read_in_two_runs(matrix, mlp_width, tile),
        matrix_scales, *_parts(hidden), rows, width, mlp_width, tile.tail,
        **_product_options(normed, tile),
    )  # fmt: skip
    return hidden


def close_branch(
    form: Tile | str, branch: Matrix, weight: Matrix, residual: Tensor, gate: Tensor | None,
    scale: Tensor, shift: Tensor | None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    partials = _partial_sums(form, branch, weight, residual)
    return _add_and_norm(partials, residual, scale, shift, branch.dtype, gate=gate)


close_mlp = close_branch


def norm(_: str, x: Tensor, scale: Tensor, shift: Tensor | None, dtype: torch.dtype) -> Tensor:
    return _add_and_norm(None, x, scale, shift, dtype)[1]


def project(
    tile: Tile, x: Tensor, weight: Matrix, bias: Tensor, activation: str | None = None
) -> Matrix:
    rows, (out_width, width) = x.shape[:-1].numel(), weight.shape
    given, out, columns = _input_and_output(x, weight, out_width, tile.columns)
    tile = tile._replace(columns=columns, step=math.gcd(tile.step, width))
    products.project[cdiv(rows, tile.rows), out_width // columns](
        *_operands(given, weight, tile), *_parts(out), bias, rows,
        width, out_width, bias.ndim > 1, activation, **_product_options(x, tile),
    )  # fmt: skip
    return out


def embed_actions(
    tile: Tile, actions: Tensor, weight: Tensor, bias: Tensor, activate: bool
) -> Matrix:
    return project(tile, actions, weight, bias, "silu" if activate else None)


def euler_step(_: str, x: Tensor, velocity: Tensor, step: ops.EulerStep) -> Tensor:
    (batch, horizon, width), following = x.shape, torch.empty_like(x)
    rowwise.euler_step[horizon, batch](
        x, velocity, step.target, step.weights, step.reached, step.forced, step.forced_point,
        following, velocity.stride(0), float(step.time), float(step.size), float(step.gain),
        horizon, width, bool(step.gain), step.clamps, **_options(x, warps=1),
    )  # fmt: skip
    return following


vision_qkv = project


def vision_attend(form: Tile | str, qkv: Tensor, tokens: int, heads: int) -> Tensor:
    if isinstance(form, str):
        with sdpa_kernel(getattr(SDPBackend, form)):
            return ops.vision_attend(qkv, tokens, heads)
    attended = qkv.new_empty(len(qkv), qkv.shape[1] // 3)
    head_dim, rows = attended.shape[1] // heads, math.gcd(form.rows, tokens)
    first = max(next_power_of_2(head_dim) // 2, _LEAST_STEP)
    attention.vision_attend[tokens // rows, heads, len(qkv) // tokens](
        qkv, attended, tokens, heads, head_dim,
        first, next_power_of_2(max(head_dim - first, _LEAST_STEP)),
        rows, math.gcd(form.step, tokens), **_options(qkv, form.warps, form.stages),
    )  # fmt: skip
    return attended


def vision_mlp(form: Tile | str, normed: Tensor, weight: Any, bias: Tensor) -> Matrix:
    if isinstance(form, str):  # cuBLAS adds the bias and takes the tanh GELU in its epilogue
        return torch._addmm_activation(bias, normed, weight.T, use_gelu=True)
    return project(form, normed, weight, bias, "gelu")


def vision_close_branch(
    form: Tile | str, branch: Matrix, weight: Matrix, bias: Tensor, residual: Tensor,
    scale: Tensor, shift: Tensor,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    partials = _partial_sums(form, branch, weight, residual)
    return _add_and_norm(partials, residual, scale, shift, branch.dtype, bias=bias, centred=True)


vision_close_mlp = vision_close_branch


def _input_and_output(
    x: Tensor, weight: Matrix, out_width: int, columns: int
) -> tuple[Matrix, Matrix, int]:
    """In the weight's format, and the output columns that one program takes."""
    if not isinstance(weight, Scaled):
        return x, x.new_empty(*x.shape[:-1], out_width), math.gcd(columns, out_width)
    (rows, width), block = x.shape, fp8.block_width(out_width)
    quantized = _new_scaled(x, width, blocks=1)
    rowwise.quantize[(rows,)](x, *quantized, width, **_options(x, warps=4))
    return quantized, _new_scaled(x, out_width, out_width // block), block


def _new_scaled(like: Tensor, width: int, blocks: int) -> Scaled:
    return Scaled(
        like.new_empty(len(like), width, dtype=fp8.FORMAT),
        # Stored block by block, since a product's step reads one block's scale for every row.
        like.new_empty(blocks, len(like), dtype=torch.float32).T,
    )


def _parts(matrix: Matrix) -> tuple[Tensor, Tensor | None]:
    return matrix if isinstance(matrix, Scaled) else (matrix, None)


def _operands(x: Matrix, weight: Matrix, tile: Tile) -> tuple[object, ...]:
    """Each is followed by its scales."""
    (left, left_scales), (right, right_scales) = _parts(x), _parts(weight)
    return _read(left, tile.rows, tile), left_scales, _read(right, tile.columns, tile), right_scales


def _read(matrix: Tensor, rows: int, tile: Tile) -> Tensor | TensorDescriptor:
    """As a program takes it, which reads so many rows at once."""
    return TensorDescriptor.from_tensor(matrix, [rows, tile.step]) if tile.tma else matrix


def _read_in_two_runs(weight: Tensor, apart: int, tile: Tile) -> Tensor | TensorDescriptor:
    if not tile.tma:
        return weight
    runs = weight.unflatten(0, (-1, apart))
    return TensorDescriptor.from_tensor(runs, [2, tile.columns // 2, tile.step])


def _partial_sums(form: Tile | str, branch: Any, weight: Any, residual: Tensor) -> Tensor:
    """Of the branch's projection: [rows, splits, width]."""
    if isinstance(form, str):
        return F.linear(branch, weight)[:, None]
    (rows, width), branch_width = residual.shape, branch.shape[1]
    if isinstance(branch, Scaled):
        step = fp8.block_width(branch_width)
        splits = math.gcd(form.splits, branch_width // step)
    else:
        splits = math.gcd(form.splits, branch_width // _LEAST_STEP)
        step = math.gcd(form.step, branch_width // splits)
    tile = form._replace(columns=math.gcd(form.columns, width), step=step)
    # An unsplit sum is rounded to the branch's dtype, as cuBLAS does. Partial sums stay float32.
    partials = residual.new_empty(rows, splits, width, dtype=branch.dtype if splits == 1 else None)
    products.split_product[cdiv(rows, tile.rows), width // tile.columns, splits](
        *_operands(branch, weight, tile), partials, rows, branch_width, width, splits,
        **_product_options(residual, tile),
    )  # fmt: skip
    return partials


def _add_and_norm(
    partials: Tensor | None, residual: Tensor, scale: Tensor, shift: Tensor | None,
    dtype: torch.dtype, *, gate: Tensor | None = None, bias: Tensor | None = None,
    centred: bool = False,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    (rows, width), normed = residual.shape, torch.empty_like(residual, dtype=dtype)
    splits, summed = (
        (0, residual) if partials is None else (partials.shape[1], torch.empty_like(residual))
    )
    rowwise.add_and_norm[(rows,)](
        partials, bias, residual, gate, scale, shift, summed, normed,
        width, splits, scale.ndim == 2, centred, **_options(residual, warps=8),
    )  # fmt: skip
    return summed, normed


@functools.cache
def can_overlap(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (9, 0)


def _options(like: Tensor, warps: int, stages: int = 1) -> dict[str, Any]:
    overlap = can_overlap(like.device)
    return {"OVERLAP": overlap, "launch_pdl": overlap, "num_warps": warps, "num_stages": stages}


def _tile_options(like: Tensor, tile: Tile) -> dict[str, Any]:
    options = _options(like, tile.warps, tile.stages)
    return options | {"PREFETCH": tile.prefetch and options["OVERLAP"]}


def _product_options(like: Tensor, tile: Tile) -> dict[str, Any]:
    sides = {"ROWS": tile.rows, "COLUMNS": tile.columns, "STEP": tile.step}
    return _tile_options(like, tile) | sides | {"TMA": tile.tma}
