"""The Triton programs.

At 50 rows a product is bound by reading its weights, and by the gaps between kernels. With
OVERLAP (Hopper's programmatic dependent launch), a kernel starts while the ones before it run, and
waits in `_await_inputs`. Before that wait it must touch no memory.

There are no atomics: the same input gives the same bits.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from pi0_model.network import ops

_NORM_EPS = tl.constexpr(ops.NORM_EPS)
_MASKED = tl.constexpr(ops.MASKED)


@triton.jit
def _await_inputs(OVERLAP: tl.constexpr):
    if OVERLAP:
        gdc_launch_dependents()
        gdc_wait()


@triton.jit
def _product(
    x_rows, live, weight_rows, LENGTH: tl.constexpr, STEP: tl.constexpr, OVERLAP: tl.constexpr
):
    """Dot products, LENGTH long, of each live row of x with each row of the weight."""
    _await_inputs(OVERLAP)
    total = tl.zeros((x_rows.shape[0], weight_rows.shape[0]), tl.float32)
    k = tl.arange(0, STEP)
    for start in range(0, LENGTH, STEP):
        x = tl.load(x_rows[:, None] + start + k[None, :], live[:, None], 0.0)
        weight = tl.load(weight_rows[None, :] + start + k[:, None])
        total = tl.dot(x, weight, total, input_precision="tf32x3")  # float32 keeps its accuracy
    return total


@triton.jit
def _paired_product(
    x_rows, live, weight, first_row, APART: tl.constexpr, WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr, STEP: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Two tiles of output columns, APART from each other, from one pass over x."""
    j = tl.arange(0, COLUMNS)
    weight_rows = weight + (first_row + j // 2 + j % 2 * APART) * WIDTH
    total = _product(x_rows, live, weight_rows, WIDTH, STEP, OVERLAP)
    return tl.split(tl.reshape(total, (x_rows.shape[0], COLUMNS // 2, 2)))


@triton.jit(do_not_specialize=["rows", "tokens"])
def project_qkv(
    normed, weight, rope, cache, queries, rows, tokens, value_stride, batch_stride,
    WIDTH: tl.constexpr, HEADS: tl.constexpr, HEAD_DIM: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    HALF: tl.constexpr = HEAD_DIM // 2
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    live = row < rows
    head = tl.program_id(1) // (HEAD_DIM // COLUMNS)
    start = tl.program_id(1) % (HEAD_DIM // COLUMNS) * (COLUMNS // 2)
    low, high = _paired_product(
        normed + row * WIDTH, live, weight, head * HEAD_DIM + start,
        HALF, WIDTH, COLUMNS, STEP, OVERLAP,
    )  # fmt: skip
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
    normed, weight, hidden, rows, WIDTH: tl.constexpr, MLP_WIDTH: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    start = tl.program_id(1) * (COLUMNS // 2)
    gate, up = _paired_product(
        normed + row * WIDTH, row < rows, weight, start, MLP_WIDTH, WIDTH, COLUMNS, STEP, OVERLAP
    )
    # The tanh GELU, since (1 + tanh(z)) / 2 = sigmoid(2z).
    gelu = gate * tl.sigmoid(1.5957691216057308 * (gate + 0.044715 * gate * gate * gate))
    column = start + tl.arange(0, COLUMNS // 2)
    tl.store(hidden + row[:, None] * MLP_WIDTH + column[None, :], gelu * up, (row < rows)[:, None])


@triton.jit(do_not_specialize=["rows"])
def project(
    x, weight, bias, out, rows, WIDTH: tl.constexpr, OUT_WIDTH: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = _product(x + row * WIDTH, row < rows, weight + column * WIDTH, WIDTH, STEP, OVERLAP)
    total += tl.load(bias + column)[None, :]
    tl.store(out + row[:, None] * OUT_WIDTH + column[None, :], total, (row < rows)[:, None])


@triton.jit(do_not_specialize=["rows"])
def split_product(
    branch, weight, partials, rows, BRANCH_WIDTH: tl.constexpr, WIDTH: tl.constexpr,
    SPLITS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """partials [rows, SPLITS, WIDTH]: a narrow output fills the GPU only if the sum is split."""
    LENGTH: tl.constexpr = BRANCH_WIDTH // SPLITS
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    split = tl.program_id(2)
    total = _product(
        branch + row * BRANCH_WIDTH + split * LENGTH, row < rows,
        weight + column * BRANCH_WIDTH + split * LENGTH, LENGTH, STEP, OVERLAP,
    )  # fmt: skip
    out = partials + (row[:, None] * SPLITS + split) * WIDTH + column[None, :]
    tl.store(out, total, (row < rows)[:, None])


@triton.jit
def add_and_norm(
    partials, residual, gate, scale, shift, new_residual, normed,
    WIDTH: tl.constexpr, SPLITS: tl.constexpr, PER_ROW: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0)
    column = tl.arange(0, WIDTH)
    own = row * WIDTH + column if PER_ROW else column
    split = row * SPLITS + tl.arange(0, SPLITS)
    _await_inputs(OVERLAP)
    x = tl.load(residual + row * WIDTH + column)
    factor = tl.load(scale + own)
    offset = 0.0 if shift is None else tl.load(shift + own)
    strength = 1.0 if gate is None else tl.load(gate + own)
    x += strength * tl.sum(tl.load(partials + split[:, None] * WIDTH + column[None, :]), 0)
    tl.store(new_residual + row * WIDTH + column, x)
    x = x * tl.rsqrt(tl.sum(x * x) / WIDTH + _NORM_EPS)
    tl.store(normed + row * WIDTH + column, x * factor + offset)


@triton.jit(do_not_specialize=["tokens", "slots", "steps"])
def attend(
    queries, cache, first, end, partials, log_sums, tokens, slots, steps,
    value_stride, batch_stride, HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, ONE_STEP: tl.constexpr,
    ROWS: tl.constexpr, STEP: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Attention over `steps` * STEP slots. partials: [batch * tokens * HEADS, splits, HEAD_DIM]."""
    local = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    split, entry = tl.program_id(1), tl.program_id(2)
    live = local < tokens * HEADS
    row = entry * tokens * HEADS + local
    dim = tl.arange(0, HEAD_DIM)
    _await_inputs(OVERLAP)
    query = tl.load(queries + row[:, None] * HEAD_DIM + dim[None, :], live[:, None], 0.0)
    lowest = 0 if first is None else tl.load(first + local // HEADS, live, 0).to(tl.int32)[:, None]
    limit = tl.load(end + entry).to(tl.int32)

    peak = tl.full((ROWS,), _MASKED, tl.float32)
    mass = tl.zeros((ROWS,), tl.float32)
    total = tl.zeros((ROWS, HEAD_DIM), tl.float32)
    for step in range(1 if ONE_STEP else steps):  # with no loop, all three loads start at once
        slot = (split * steps + step) * STEP + tl.arange(0, STEP)
        entries = cache + entry * batch_stride + slot[:, None] * HEAD_DIM + dim[None, :]
        keys = tl.load(entries, (slot < slots)[:, None], 0.0)
        values = tl.load(entries + value_stride, (slot < slots)[:, None], 0.0)
        scores = tl.dot(query, tl.trans(keys), input_precision="ieee")
        seen = (slot[None, :] >= lowest) & (slot[None, :] < limit)
        scores = tl.where(seen, scores * (1.4426950408889634 * HEAD_DIM**-0.5), _MASKED)
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp2(scores - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        mass = mass * decay + tl.sum(weights, 1)
        total = tl.dot(
            weights.to(values.dtype), values, total * decay[:, None], input_precision="ieee"
        )
        peak = new_peak
    part = row * tl.num_programs(1) + split
    tl.store(
        partials + part[:, None] * HEAD_DIM + dim[None, :],
        total * (1 / mass)[:, None],
        live[:, None],
    )
    tl.store(log_sums + part, peak + tl.log2(mass), live)


@triton.jit(do_not_specialize=["splits"])
def merge_attention(
    partials, log_sums, attended, splits,
    HEAD_DIM: tl.constexpr, MOST_SPLITS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0)
    split, dim = tl.arange(0, MOST_SPLITS), tl.arange(0, HEAD_DIM)
    part, used = row * splits + split, split < splits
    _await_inputs(OVERLAP)
    values = tl.load(partials + part[:, None] * HEAD_DIM + dim[None, :], used[:, None], 0.0)
    log_sum = tl.load(log_sums + part, used, _MASKED)
    weights = tl.exp2(log_sum - tl.max(log_sum))
    merged = tl.sum(values * weights[:, None], 0) * (1 / tl.sum(weights))
    tl.store(attended + row * HEAD_DIM + dim, merged)


@triton.jit(do_not_specialize=["rows", "splits"])
def merge_and_project(
    attended, log_sums, weight, partials, rows, splits,
    HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, WIDTH: tl.constexpr, MOST_SPLITS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """`merge_attention` inside `split_product`, which gives each head one part of its sum."""
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    head, split, k = tl.program_id(2), tl.arange(0, MOST_SPLITS), tl.arange(0, STEP)
    part = (row[:, None] * HEADS + head) * splits + split[None, :]
    used = (row < rows)[:, None] & (split < splits)[None, :]
    _await_inputs(OVERLAP)
    log_sum = tl.load(log_sums + part, used, _MASKED)
    shares = tl.exp2(log_sum - tl.max(log_sum, 1)[:, None])
    shares *= (1 / tl.sum(shares, 1))[:, None]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, HEAD_DIM, STEP):
        values = attended + part[:, :, None] * HEAD_DIM + start + k[None, None, :]
        merged = tl.sum(tl.load(values, used[:, :, None], 0.0) * shares[:, :, None], 1)
        tile = tl.load(weight + (column[None, :] * HEADS + head) * HEAD_DIM + start + k[:, None])
        total = tl.dot(merged.to(tile.dtype), tile, total, input_precision="tf32x3")
    out = partials + (row[:, None] * HEADS + head) * WIDTH + column[None, :]
    tl.store(out, total, (row < rows)[:, None])
