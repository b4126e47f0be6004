"""Matrix products, each with the work that follows it.

Where a program takes `..._scales`, they are None, or those of FP8 values: see `fp8.Scaled`.
"""

import triton
import triton.language as tl

from pi0_model.backends.triton.programs.rowwise import scaled_to_fp8
from pi0_model.backends.triton.programs.tile import columns_of, halves, product


@triton.jit
def _rescaled(total, x_scales, row, live, weight_scales, weight_row):
    if x_scales is not None:
        total *= tl.load(x_scales + row, live, 0.0)[:, None]
    if weight_scales is not None:
        total *= tl.load(weight_scales + weight_row)[None, :]
    return total


@triton.jit
def _store(out, out_scales, values, row, rows, OUT_WIDTH: tl.constexpr):
    """Program (i, j) has the j-th tile of columns. In FP8 that is a block, with its own scale."""
    COLUMNS: tl.constexpr = values.shape[1]
    live = row < rows
    if out_scales is not None:
        values, scales = scaled_to_fp8(values)
        tl.store(out_scales + tl.program_id(1) * rows + row, scales, live)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    tl.store(out + row[:, None].to(tl.int64) * OUT_WIDTH + column[None, :], values, live[:, None])


@triton.jit
def _gelu(x):
    """The tanh form, since (1 + tanh(z)) / 2 = sigmoid(2z)."""
    return x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))


@triton.jit(do_not_specialize=["rows", "tokens"])
def project_qkv(
    normed, weight, rope, cache, queries, rows, tokens, value_stride, batch_stride,
    WIDTH: tl.constexpr, HEADS: tl.constexpr, HEAD_DIM: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
    OVERLAP: tl.constexpr, PREFETCH: tl.constexpr, TMA: tl.constexpr,
):  # fmt: skip
    HALF: tl.constexpr = HEAD_DIM // 2
    first_row = tl.program_id(0) * ROWS
    row = first_row + tl.arange(0, ROWS)
    live = row < rows
    head = tl.program_id(1) // (HEAD_DIM // COLUMNS)
    start = tl.program_id(1) % (HEAD_DIM // COLUMNS) * (COLUMNS // 2)
    total = product(
        normed, weight, rows, first_row, head * HEAD_DIM + start, 0, WIDTH, WIDTH, HALF,
        ROWS, COLUMNS, STEP, OVERLAP, PREFETCH, TMA,
    )  # fmt: skip
    low, high = halves(total)
    column = start + tl.arange(0, COLUMNS // 2)[None, :]
    rotates = row[:, None] < tl.where(head <= HEADS, rows, 0)  # the last head is the values
    cos = tl.load(rope + row[:, None] * HEAD_DIM + column, rotates, 1.0)
    sin = tl.load(rope + row[:, None] * HEAD_DIM + HALF + column, rotates, 0.0)
    if head < HEADS:
        out = queries + (row * HEADS + head) * HEAD_DIM
    else:
        out = (
            cache
            + (head - HEADS) * value_stride
            + row // tokens * batch_stride
            + row % tokens * HEAD_DIM
        )
    tl.store(out[:, None] + column, low * cos - high * sin, live[:, None])
    tl.store(out[:, None] + HALF + column, high * cos + low * sin, live[:, None])


@triton.jit(do_not_specialize=["rows"])
def gated_mlp(
    normed, normed_tail, normed_scales, weight, weight_scales, hidden, hidden_scales, rows,
    WIDTH: tl.constexpr, MLP_WIDTH: tl.constexpr, TAIL: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
    OVERLAP: tl.constexpr, PREFETCH: tl.constexpr, TMA: tl.constexpr,
):  # fmt: skip
    """The images fill whole tiles, and a prompt adds a few rows. Those get a tile of TAIL rows."""
    first_row = tl.program_id(0) * ROWS
    if TAIL > 0 and rows - first_row <= TAIL:
        _gated_tile(
            normed_tail, normed_scales, weight, weight_scales, hidden, hidden_scales, rows,
            first_row, WIDTH, MLP_WIDTH, TAIL, COLUMNS, STEP, OVERLAP, PREFETCH, TMA,
        )  # fmt: skip
    else:
        _gated_tile(
            normed, normed_scales, weight, weight_scales, hidden, hidden_scales, rows,
            first_row, WIDTH, MLP_WIDTH, ROWS, COLUMNS, STEP, OVERLAP, PREFETCH, TMA,
        )  # fmt: skip


@triton.jit
def _gated_tile(
    normed, normed_scales, weight, weight_scales, hidden, hidden_scales, rows, first_row,
    WIDTH: tl.constexpr, MLP_WIDTH: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
    OVERLAP: tl.constexpr, PREFETCH: tl.constexpr, TMA: tl.constexpr,
):  # fmt: skip
    row, first_column = first_row + tl.arange(0, ROWS), tl.program_id(1) * (COLUMNS // 2)
    total = product(
        normed, weight, rows, first_row, first_column, 0, WIDTH, WIDTH, MLP_WIDTH,
        ROWS, COLUMNS, STEP, OVERLAP, PREFETCH, TMA,
    )  # fmt: skip
    weight_row = columns_of(first_column, MLP_WIDTH, COLUMNS)
    gate, up = halves(_rescaled(total, normed_scales, row, row < rows, weight_scales, weight_row))
    _store(hidden, hidden_scales, _gelu(gate) * up, row, rows, MLP_WIDTH)


@triton.jit(do_not_specialize=["rows"])
def project(
    x, x_scales, weight, weight_scales, out, out_scales, bias, rows,
    WIDTH: tl.constexpr, OUT_WIDTH: tl.constexpr, PER_ROW: tl.constexpr, ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
    OVERLAP: tl.constexpr, PREFETCH: tl.constexpr, TMA: tl.constexpr,
):  # fmt: skip
    """With PER_ROW, each row has a bias of its own."""
    first_row, first_column = tl.program_id(0) * ROWS, tl.program_id(1) * COLUMNS
    row, column = first_row + tl.arange(0, ROWS), first_column + tl.arange(0, COLUMNS)
    live = row < rows
    total = product(
        x, weight, rows, first_row, first_column, 0, WIDTH, WIDTH, 0,
        ROWS, COLUMNS, STEP, OVERLAP, PREFETCH, TMA,
    )  # fmt: skip
    total = _rescaled(total, x_scales, row, live, weight_scales, column)
    if PER_ROW:
        total += tl.load(bias + row[:, None] * OUT_WIDTH + column[None, :], live[:, None], 0.0)
    else:
        total += tl.load(bias + column)[None, :]
    if ACTIVATION == "gelu":
        total = _gelu(total)
    elif ACTIVATION == "silu":
        total *= tl.sigmoid(total)
    _store(out, out_scales, total, row, rows, OUT_WIDTH)


@triton.jit(do_not_specialize=["rows"])
def split_product(
    branch, branch_scales, weight, weight_scales, partials, rows,
    BRANCH_WIDTH: tl.constexpr, WIDTH: tl.constexpr, SPLITS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
    OVERLAP: tl.constexpr, PREFETCH: tl.constexpr, TMA: tl.constexpr,
):  # fmt: skip
    """partials [rows, SPLITS, WIDTH]: a narrow output fills the GPU only if the sum is split.

    In FP8, a step is one of the branch's blocks.
    """
    LENGTH: tl.constexpr = BRANCH_WIDTH // SPLITS
    first_row, first_column = tl.program_id(0) * ROWS, tl.program_id(1) * COLUMNS
    row, column = first_row + tl.arange(0, ROWS), first_column + tl.arange(0, COLUMNS)
    live, split = row < rows, tl.program_id(2)
    total = product(
        branch, weight, rows, first_row, first_column, split * LENGTH, BRANCH_WIDTH, LENGTH, 0,
        ROWS, COLUMNS, STEP, OVERLAP, PREFETCH, TMA, branch_scales,
    )  # fmt: skip
    total = _rescaled(total, None, row, live, weight_scales, column)
    out = partials + (row[:, None] * SPLITS + split) * WIDTH + column[None, :]
    tl.store(out, total, live[:, None])
