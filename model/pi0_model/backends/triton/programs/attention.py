"""Attention, with a running softmax in base 2."""

import math

import triton
import triton.language as tl

from pi0_model.backends.triton.programs.overlap import await_inputs, prefetch
from pi0_model.network import ops

_MASKED = tl.constexpr(ops.MASKED)
_LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def _softmax_step(scores, peak, mass):
    """These scores' weights, what earlier weights shrink by, and the new peak and sum."""
    new_peak = tl.maximum(peak, tl.max(scores, 1))
    weights = tl.exp2(scores - new_peak[:, None])
    decay = tl.exp2(peak - new_peak)
    return weights, decay, new_peak, mass * decay + tl.sum(weights, 1)


@triton.jit
def _add_values(total, decay, weights, values):
    return tl.dot(weights.to(values.dtype), values, total * decay[:, None], input_precision="ieee")


@triton.jit(do_not_specialize=["tokens", "slots", "steps"])
def attend(
    queries, cache, first, end, partials, log_sums, tokens, slots, steps,
    value_stride, batch_stride, HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, ONE_STEP: tl.constexpr,
    ROWS: tl.constexpr, STEP: tl.constexpr, OVERLAP: tl.constexpr, PREFETCH: tl.constexpr,
):  # fmt: skip
    """Attention over `steps` * STEP slots. partials: [batch * tokens * HEADS, splits, HEAD_DIM]."""
    local = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    split, entry = tl.program_id(1), tl.program_id(2)
    live = local < tokens * HEADS
    row = entry * tokens * HEADS + local
    dim = tl.arange(0, HEAD_DIM)
    if PREFETCH:  # the first step's keys and values
        ahead = tl.minimum(split * steps * STEP + tl.arange(0, STEP), slots - 1)
        prefetch(cache + entry * batch_stride + ahead * HEAD_DIM, HEAD_DIM)
        prefetch(cache + value_stride + entry * batch_stride + ahead * HEAD_DIM, HEAD_DIM)
    await_inputs(OVERLAP)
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
        scores = tl.where(seen, scores * (_LOG2_E * HEAD_DIM**-0.5), _MASKED)
        weights, decay, peak, mass = _softmax_step(scores, peak, mass)
        total = _add_values(total, decay, weights, values)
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
    await_inputs(OVERLAP)
    values = tl.load(partials + part[:, None] * HEAD_DIM + dim[None, :], used[:, None], 0.0)
    log_sum = tl.load(log_sums + part, used, _MASKED)
    weights = tl.exp2(log_sum - tl.max(log_sum))
    merged = tl.sum(values * weights[:, None], 0) * (1 / tl.sum(weights))
    tl.store(attended + row * HEAD_DIM + dim, merged)


@triton.jit(do_not_specialize=["rows", "splits"])
def merge_and_project(
    attended, log_sums, weight, partials, rows, splits,
    HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, WIDTH: tl.constexpr, MOST_SPLITS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
    OVERLAP: tl.constexpr, PREFETCH: tl.constexpr,
):  # fmt: skip
    """`merge_attention` inside `split_product`, which gives each head one part of its sum."""
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    head, split, k = tl.program_id(2), tl.arange(0, MOST_SPLITS), tl.arange(0, STEP)
    part = (row[:, None] * HEADS + head) * splits + split[None, :]
    used = (row < rows)[:, None] & (split < splits)[None, :]
    weight_rows = weight + (column * HEADS + head) * HEAD_DIM
    if PREFETCH:
        prefetch(weight_rows, HEAD_DIM)
    await_inputs(OVERLAP)
    log_sum = tl.load(log_sums + part, used, _MASKED)
    shares = tl.exp2(log_sum - tl.max(log_sum, 1)[:, None])
    shares *= (1 / tl.sum(shares, 1))[:, None]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, HEAD_DIM, STEP):
        values = attended + part[:, :, None] * HEAD_DIM + start + k[None, None, :]
        merged = tl.sum(tl.load(values, used[:, :, None], 0.0) * shares[:, :, None], 1)
        tile = tl.load(weight_rows[None, :] + start + k[:, None])
        total = tl.dot(merged.to(tile.dtype), tile, total, input_precision="tf32x3")
    out = partials + (row[:, None] * HEADS + head) * WIDTH + column[None, :]
    tl.store(out, total, (row < rows)[:, None])


@triton.jit
def _load_head(rows, HEAD_DIM: tl.constexpr, FIRST: tl.constexpr, SECOND: tl.constexpr):
    first, second = tl.arange(0, FIRST)[None, :], FIRST + tl.arange(0, SECOND)[None, :]
    return (
        tl.load(rows[:, None] + first, first < HEAD_DIM, 0.0),
        tl.load(rows[:, None] + second, second < HEAD_DIM, 0.0),
    )


@triton.jit
def vision_attend(
    qkv, attended, TOKENS: tl.constexpr, HEADS: tl.constexpr, HEAD_DIM: tl.constexpr,
    FIRST: tl.constexpr, SECOND: tl.constexpr,
    ROWS: tl.constexpr, STEP: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """A tile's side is a power of two, so a head of 72 is taken in two parts, of 64 and 16."""
    WIDTH: tl.constexpr = HEADS * HEAD_DIM
    head, image = tl.program_id(1), tl.program_id(2)
    row = image * TOKENS + tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    qkv += head * HEAD_DIM
    await_inputs(OVERLAP)
    query_1, query_2 = _load_head(qkv + row * (3 * WIDTH), HEAD_DIM, FIRST, SECOND)
    peak = tl.full((ROWS,), _MASKED, tl.float32)
    mass = tl.zeros((ROWS,), tl.float32)
    total_1, total_2 = tl.zeros((ROWS, FIRST), tl.float32), tl.zeros((ROWS, SECOND), tl.float32)
    for start in range(0, TOKENS, STEP):
        others = qkv + (image * TOKENS + start + tl.arange(0, STEP)) * (3 * WIDTH)
        keys_1, keys_2 = _load_head(others + WIDTH, HEAD_DIM, FIRST, SECOND)
        values_1, values_2 = _load_head(others + 2 * WIDTH, HEAD_DIM, FIRST, SECOND)
        scores = tl.dot(query_1, tl.trans(keys_1), input_precision="ieee")
        scores = tl.dot(query_2, tl.trans(keys_2), scores, input_precision="ieee")
        weights, decay, peak, mass = _softmax_step(scores * (_LOG2_E * HEAD_DIM**-0.5), peak, mass)
        total_1 = _add_values(total_1, decay, weights, values_1)
        total_2 = _add_values(total_2, decay, weights, values_2)
    out, share = attended + row[:, None] * WIDTH + head * HEAD_DIM, (1 / mass)[:, None]
    first, second = tl.arange(0, FIRST)[None, :], FIRST + tl.arange(0, SECOND)[None, :]
    tl.store(out + first, total_1 * share, first < HEAD_DIM)
    tl.store(out + second, total_2 * share, second < HEAD_DIM)
