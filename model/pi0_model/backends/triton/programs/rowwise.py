"""The programs between the products, which read each value once."""

import triton
import triton.language as tl

from pi0_model.backends import fp8
from pi0_model.backends.triton.programs.overlap import await_inputs
from pi0_model.network import ops

_NORM_EPS = tl.constexpr(ops.NORM_EPS)
_FP8_LARGEST = tl.constexpr(fp8.LARGEST)
_FP8_LEAST_PEAK = tl.constexpr(fp8.LEAST_PEAK)


@triton.jit
def scaled_to_fp8(x):
    """As `fp8.quantized`, along the last axis. Storing the values rounds them."""
    scales = tl.maximum(tl.max(tl.abs(x), -1), _FP8_LEAST_PEAK) * (1 / _FP8_LARGEST)
    return x * tl.expand_dims(1 / scales, -1), scales


@triton.jit
def quantize(x, values, scales, WIDTH: tl.constexpr, OVERLAP: tl.constexpr):
    row = tl.program_id(0)
    column = tl.arange(0, triton.next_power_of_2(WIDTH))
    await_inputs(OVERLAP)
    plain = tl.load(x + row * WIDTH + column, column < WIDTH, 0.0)
    scaled, scale = scaled_to_fp8(plain.to(tl.float32))
    tl.store(values + row * WIDTH + column, scaled, column < WIDTH)
    tl.store(scales + row, scale)


@triton.jit
def add_and_norm(
    partials, bias, residual, gate, scale, shift, new_residual, normed,
    WIDTH: tl.constexpr, SPLITS: tl.constexpr, PER_ROW: tl.constexpr, CENTRED: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    """A layer norm if CENTRED, else an RMS norm. With no `partials` there is nothing to add."""
    row = tl.program_id(0)
    column = tl.arange(0, triton.next_power_of_2(WIDTH))
    live = column < WIDTH
    own = row * WIDTH + column if PER_ROW else column
    await_inputs(OVERLAP)
    x = tl.load(residual + row * WIDTH + column, live, 0.0)
    factor = tl.load(scale + own, live, 0.0)
    offset = 0.0 if shift is None else tl.load(shift + own, live, 0.0)
    if partials is not None:
        strength = 1.0 if gate is None else tl.load(gate + own, live, 0.0)
        split = row * SPLITS + tl.arange(0, SPLITS)
        parts = tl.load(partials + split[:, None] * WIDTH + column[None, :], live[None, :], 0.0)
        update = tl.sum(parts.to(tl.float32), 0)
        if bias is not None:
            update += tl.load(bias + column, live, 0.0).to(tl.float32)
        x += strength * update
        tl.store(new_residual + row * WIDTH + column, x, live)
    if CENTRED:
        x = tl.where(live, x - tl.sum(x) / WIDTH, 0.0)
    x = x * tl.rsqrt(tl.sum(x * x) / WIDTH + _NORM_EPS)
    tl.store(normed + row * WIDTH + column, x * factor + offset, live)


@triton.jit(do_not_specialize=["velocity_stride"])
def euler_step(
    x, velocity, target, weights, reached, forced, forced_point, following,
    velocity_stride, time, size, gain, HORIZON: tl.constexpr, WIDTH: tl.constexpr,
    GUIDES: tl.constexpr, CLAMPS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    action, entry = tl.program_id(0), tl.program_id(1)
    column = tl.arange(0, triton.next_power_of_2(WIDTH))
    live, at = column < WIDTH, (entry * HORIZON + action) * WIDTH + column
    await_inputs(OVERLAP)
    point = tl.load(x + at, live)
    slope = tl.load(velocity + entry * velocity_stride + action * WIDTH + column, live)
    wanted, weight = tl.load(target + at, live), tl.load(weights + entry * HORIZON + action)
    is_forced, instead = tl.load(forced + entry), tl.load(forced_point + at, live)
    if GUIDES:
        slope -= gain * weight * (wanted - (point - time * slope))
    point -= size * slope
    if CLAMPS:
        point = tl.where(weight > 0, wanted, point)
    tl.store(reached + at, point, live)
    tl.store(following + at, tl.where(is_forced, instead, point), live)
