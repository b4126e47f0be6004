"""One program's tile of a matrix product.

x is [rows, WIDTH], and the weight is [output columns, WIDTH]. Both are pointers, or with TMA,
descriptors for the GPU's copy engine, which fills rows past the end with zeros.
"""

import triton
import triton.language as tl

from pi0_model.backends.triton.programs.overlap import await_inputs, prefetch


@triton.jit
def product(
    x, weight, rows, first_row, first_column, start,
    WIDTH: tl.constexpr, LENGTH: tl.constexpr, APART: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
    OVERLAP: tl.constexpr, PREFETCH: tl.constexpr, TMA: tl.constexpr, step_scales=None,
):  # fmt: skip
    """[ROWS, COLUMNS] sums, each of LENGTH terms from `start`. It waits for the earlier kernels.

    Unless APART is 0, the columns are two runs that begin so far apart: see `halves`.
    step_scales: [WIDTH / STEP, rows], if x has a scale for each step.
    """
    row, k = first_row + tl.arange(0, ROWS), tl.arange(0, STEP)
    live = row < rows
    if not TMA:
        x_rows = x + row.to(tl.int64) * WIDTH + start
        weight_rows = weight + columns_of(first_column, APART, COLUMNS) * WIDTH + start
        if PREFETCH:
            prefetch(weight_rows, LENGTH)
    await_inputs(OVERLAP)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for done in range(0, LENGTH, STEP):
        if TMA:
            left = x.load([first_row, start + done])
            right = _copied_weights(weight, first_column, start + done, APART, COLUMNS, STEP)
        else:
            left = tl.load(x_rows[:, None] + done + k[None, :], live[:, None], 0.0)
            right = tl.load(weight_rows[None, :] + done + k[:, None])
        if step_scales is None:
            total = tl.dot(left, right, total, input_precision="tf32x3")  # float32 stays accurate
        else:
            scales = tl.load(step_scales + (start + done) // STEP * rows + row, live, 0.0)
            total += tl.dot(left, right) * scales[:, None]
    return total


@triton.jit
def columns_of(first, APART: tl.constexpr, COLUMNS: tl.constexpr):
    j = tl.arange(0, COLUMNS)
    return first + j if APART == 0 else first + j % (COLUMNS // 2) + j // (COLUMNS // 2) * APART


@triton.jit
def halves(total):
    """The two runs of columns, which one pass over x gave."""
    return total.reshape(total.shape[0], 2, total.shape[1] // 2).permute(0, 2, 1).split()


@triton.jit
def _copied_weights(
    weight, first, k, APART: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr
):
    if APART == 0:
        tile = weight.load([first, k])
    else:  # it is described as [runs, APART, WIDTH]
        tile = weight.load([first // APART, first % APART, k]).reshape(COLUMNS, STEP)
    return tile.T
