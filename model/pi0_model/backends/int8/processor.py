"""Whether this processor's 8-bit products are right, and faster than its others."""

import time
import timeit

import torch

from pi0_model.backends import onednn
from pi0_model.backends.int8 import products
from pi0_model.errors import SetupError

_ROWS, _WIDTH = 256, 1024
_LEAST_ROUNDS, _MOST_SECONDS = 3, 3.0


def require_fast_and_exact(dtype: torch.dtype) -> None:
    """It tries them, since a virtual machine or a variable can hide what the processor has."""
    if not (torch.backends.mkldnn.is_available() and torch.cpu._is_avx2_supported()):
        raise SetupError("--int8 needs an x86 processor with VNNI, and a torch with oneDNN")
    # Without VNNI, pairs of products are added in 16 bits, which the largest values overflow.
    ones = torch.ones(_WIDTH, _WIDTH)
    rows, weight = products.rounded(products.rotated(ones[:_ROWS])), products.packed(ones)
    sums = products.rescaled(products.product(rows, weight, torch.float32))
    if not torch.allclose(sums, torch.tensor(float(_WIDTH))):
        raise SetupError(
            "--int8 would give wrong actions here, because this processor's 8-bit sums overflow. "
            "It needs VNNI, which Intel has from Cascade Lake and Alder Lake on, and AMD from Zen 4"
        )
    name = str(dtype).removeprefix("torch.")
    if dtype == torch.bfloat16 and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        raise SetupError("--int8 needs --dtype float32 here, since this processor has no bfloat16")

    plain_rows, plain_weight = ones[:_ROWS].to(dtype), onednn.packed(ones.to(dtype))
    ours: list[float] = []
    plain: list[float] = []
    deadline = time.monotonic() + _MOST_SECONDS
    # Other work can delay any run, so the best times count, and a loss gets more rounds.
    while len(ours) < _LEAST_ROUNDS or min(ours) >= min(plain):
        if len(ours) >= _LEAST_ROUNDS and time.monotonic() > deadline:
            raise SetupError(
                f"--int8 would be slower here: on this processor, an 8-bit product takes "
                f"{min(ours) / min(plain):.1f} times as long as one in {name}"
            )
        ours.append(timeit.timeit(lambda: products.product(rows, weight, dtype), number=1))
        plain.append(timeit.timeit(lambda: onednn.linear(plain_rows, plain_weight), number=1))
