"""Hiding the gaps between kernels.

At 50 rows a product is bound by reading its weights, and by those gaps. With OVERLAP (Hopper's
programmatic dependent launch), a kernel starts while the ones before it run, and waits in
`await_inputs`. Before that wait it must neither load nor store, but it may `prefetch`.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

_LINE_BITS = tl.constexpr(1024)


@triton.jit
def await_inputs(OVERLAP: tl.constexpr):
    if OVERLAP:
        gdc_launch_dependents()
        gdc_wait()


@triton.jit
def prefetch(rows, LENGTH: tl.constexpr):
    """Start moving each row into L2. That cache is coherent, so a later write is still seen."""
    PER_LINE: tl.constexpr = _LINE_BITS // rows.dtype.element_ty.primitive_bitwidth
    line = tl.arange(0, triton.next_power_of_2((LENGTH + PER_LINE - 1) // PER_LINE))
    addresses = rows[:, None] + tl.minimum(line * PER_LINE, LENGTH - 1)[None, :]
    tl.inline_asm_elementwise(
        "prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [addresses.to(tl.int64, bitcast=True)],
        dtype=tl.int32, is_pure=False, pack=1,
    )  # fmt: skip
