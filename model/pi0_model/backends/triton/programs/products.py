"""Matrix products, each with the work that follows it.

Where a program takes `..._scales`, they are None, or those of FP8 values: see `fp8.Scaled`.
"""

import triton
import triton.language as tl

from pi0_model.backends.triton.programs.overlap import await_inputs, prefetch
from pi0_model.backends.triton.programs.rowwise import scaled_to_fp8


@triton.jit
def _product(
    x_rows, live, weight_rows, LENGTH: tl.constexpr, STEP: tl.constexpr,
    OVERLAP: tl.constexpr, PREFETCH: tl.constexpr, step_scales=None,
):  # fmt: skip
    """Dot products, LENGTH long, of each live row of x with each row of the weight.

    step_scales: for each row of x, where its scales begin, if it has one for each step.
    """
    if PREFETCH:
        prefetch(weight_rows, LENGTH)
    await_inputs(OVERLAP)
    total = tl.zeros((x_rows.shape[0], weight_rows.shape[0]), tl.float32)
    k = tl.arange(0, STEP)
    for start in range(0, LENGTH, STEP):
        x = tl.load(x_rows[:, None] + start + k[None, :], live[:, None], 0.0)
        weight = tl.load(weight_rows[None, :] + start + k[:, None])
        if step_scales is None:
            total = tl.dot(x, weight, total, input_precision="tf32x3")  # float32 stays accurate
        else:
            scales = tl.load(step_scales + start // STEP, live, 0.0)  # on its way during the dot
            total += tl.dot(x, weight) * scales[:, None]
    return total


@triton.jit
def _rescaled(total, x_scales, row, live, weight_scales, weight_row):
    if x_scales is not None:
        total *= tl.load(x_scales + row, live, 0.0)[:, None]
    if weight_scales is not None:
        total *= tl.load(weight_scales + weight_row)[None, :]
    return total


@triton.jit
def _store(out, out_scales, values, row, live, OUT_WIDTH: tl.constexpr):
    """Program (i, j) has the j-th tile of columns. In FP8 that is a block, with its own scale."""
    COLUMNS: tl.constexpr = values.shape[1]
    if out_scales is not None:
        values, scales = scaled_to_fp8(values)
        tl.store(out_scales + row * (OUT_WIDTH // COLUMNS) + tl.program_id(1), scales, live)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    tl.store(out + row[:, None].to(tl.int64) * OUT_WIDTH + column[None, :], values, live[:, None])


@triton.jit
def _paired_rows(first, APART: tl.constexpr, COLUMNS: tl.constexpr):
    """Two runs of the weight's rows, interleaved, so that one pass over x gives both."""
    j = tl.arange(0, COLUMNS)
    return first + j // 2 + j % 2 * APART


@triton.jit
def _unpaired(total):
    return tl.split(tl.reshape(total, (total.shape[0], total.shape[1] // 2, 2)))


@triton.jit
def _gelu(x):
    """The tanh form, since (1 + tanh(z)) / 2 = sigmoid(2z)."""
    return x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))


@triton.jit(do_not_specialize=["rows", "tokens"])
def project_qkv(
    normed, weight, rope, cache, queries, rows, tokens, value_stride, batch_stride,
    WIDTH: tl.constexpr, HEADS: tl.constexpr, HEAD_DIM: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
    OVERLAP: tl.constexpr, PREFETCH: tl.constexpr,
):  # fmt: skip
    HALF: tl.constexpr = HEAD_DIM // 2
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    live = row < rows
    head = tl.program_id(1) // (HEAD_DIM // COLUMNS)
    start = tl.program_id(1) % (HEAD_DIM // COLUMNS) * (COLUMNS // 2)
    weight_rows = weight + _paired_rows(head * HEAD_DIM + start, HALF, COLUMNS) * WIDTH
    low, high = _unpaired(
        _product(normed + row * WIDTH, live, weight_rows, WIDTH, STEP, OVERLAP, PREFETCH)
    )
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
    normed, normed_scales, weight, weight_scales, hidden, hidden_scales, rows,
    WIDTH: tl.constexpr, MLP_WIDTH: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
    OVERLAP: tl.constexpr, PREFETCH: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    live = row < rows
    weight_row = _paired_rows(tl.program_id(1) * (COLUMNS // 2), MLP_WIDTH, COLUMNS)
    total = _product(
        normed + row * WIDTH, live, weight + weight_row * WIDTH, WIDTH, STEP, OVERLAP, PREFETCH
    )
    gate, up = _unpaired(_rescaled(total, normed_scales, row, live, weight_scales, weight_row))
    _store(hidden, hidden_scales, _gelu(gate) * up, row, live, MLP_WIDTH)


@triton.jit(do_not_specialize=["rows"])
def project(
    x, x_scales, weight, weight_scales, out, out_scales, bias, rows,
    WIDTH: tl.constexpr, OUT_WIDTH: tl.constexpr, PER_ROW: tl.constexpr, ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
    OVERLAP: tl.constexpr, PREFETCH: tl.constexpr,
):  # fmt: skip
    """With PER_ROW, each row has a bias of its own."""
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    live = row < rows
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = _product(x + row * WIDTH, live, weight + column * WIDTH, WIDTH, STEP, OVERLAP, PREFETCH)
    total = _rescaled(total, x_scales, row, live, weight_scales, column)
    if PER_ROW:
        total += tl.load(bias + row[:, None] * OUT_WIDTH + column[None, :], live[:, None], 0.0)
    else:
        total += tl.load(bias + column)[None, :]
    if ACTIVATION == "gelu":
        total = _gelu(total)
    elif ACTIVATION == "silu":
        total *= tl.sigmoid(total)
    _store(out, out_scales, total, row, live, OUT_WIDTH)


@triton.jit(do_not_specialize=["rows"])
def split_product(
    branch, branch_scales, weight, weight_scales, partials, rows,
    BRANCH_WIDTH: tl.constexpr, WIDTH: tl.constexpr, SPLITS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
    OVERLAP: tl.constexpr, PREFETCH: tl.constexpr,
):  # fmt: skip
    """partials [rows, SPLITS, WIDTH]: a narrow output fills the GPU only if the sum is split.

    In FP8, a step is one of the branch's blocks.
    """
    LENGTH: tl.constexpr = BRANCH_WIDTH // SPLITS
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    live = row < rows
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    split = tl.program_id(2)
    if branch_scales is not None:
        branch_scales += (row * SPLITS + split) * (LENGTH // STEP)
    total = _product(
        branch + row.to(tl.int64) * BRANCH_WIDTH + split * LENGTH, live,
        weight + column * BRANCH_WIDTH + split * LENGTH, LENGTH, STEP, OVERLAP, PREFETCH,
        branch_scales,
    )  # fmt: skip
    total = _rescaled(total, None, row, live, weight_scales, column)
    out = partials + (row[:, None] * SPLITS + split) * WIDTH + column[None, :]
    tl.store(out, total, live[:, None])
