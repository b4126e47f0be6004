"""The backends, by the names that plans use."""

from pi0_model.backends.backend import Backend
from pi0_model.backends.compiled import Compiled
from pi0_model.backends.fp8 import Fp8
from pi0_model.backends.int8.backend import Int8
from pi0_model.backends.onednn import OneDnn
from pi0_model.backends.padded import Padded
from pi0_model.backends.triton.backend import FP8_MLP_KERNELS, KERNELS, MLP_KERNELS

BACKENDS: dict[str, Backend] = {
    "compiled": Compiled(),
    "fp8": Fp8(),
    "int8": Int8(fused=False),
    "int8-fused": Int8(fused=True),
    "onednn": OneDnn(),
    "padded": Padded(),
    "triton": KERNELS,
    "triton-fp8-mlp": FP8_MLP_KERNELS,
    "triton-mlp": MLP_KERNELS,
}
