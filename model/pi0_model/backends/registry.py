"""The backends, by the names that plans use."""

from pi0_model.backends.backend import Backend
from pi0_model.backends.compiled import Compiled
from pi0_model.backends.fp8 import Fp8
from pi0_model.backends.onednn import OneDnn
from pi0_model.backends.triton.backend import Triton

BACKENDS: dict[str, Backend] = {
    "compiled": Compiled(),
    "fp8": Fp8(),
    "onednn": OneDnn(),
    "triton": Triton(),
}
