"""What a backend is: one way to compute the operations of `network.ops`."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, get_args

import torch
from torch import Tensor

from pi0_model.network.ops import Ops
from pi0_model.network.sizes import ModelSizes

Stage = Literal["vision", "prefix", "denoise"]  # for π0-FAST, "denoise" is its decoding
STAGES: tuple[Stage, ...] = get_args(Stage)

# By operation, one of its candidates: strings, numbers and tuples of them, so that JSON holds it.
# None keeps the operation of the backends below.
Choice = Mapping[str, Any]


class Target(NamedTuple):
    """What is to be computed, and where."""

    sizes: ModelSizes
    device: torch.device
    dtype: torch.dtype

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"


class Tolerance(NamedTuple):
    """The relative L2 error that is allowed against the plain path in the same dtype."""

    activations: float  # image features, each layer's keys and values, π0-FAST's hidden state
    velocity: float  # of the Euler steps, each from the same point and the same cache


ROUNDING = {torch.float32: Tolerance(1e-4, 1e-4), torch.bfloat16: Tolerance(5e-2, 2e-2)}


class Backend:
    """A stage has a list of backends, and each changes what those before it gave.

    A backend keeps no state and changes none of its arguments. These defaults change nothing.
    """

    converts_weights = False  # whether it has its own `weight` or `bias`
    compiles = False  # if so, it runs only the shapes that were warmed up

    def suits(self, target: Target) -> bool:
        """Whether to try it, unasked."""
        return True

    def require(self, target: Target) -> None:
        """Raise a SetupError if it was asked for and cannot work."""

    def diagnose(self, target: Target) -> str | None:
        """After a failure: what this machine lacks, and how to get it."""
        return None

    def tolerance(self, dtype: torch.dtype) -> Tolerance:
        return ROUNDING[dtype]

    def weight(self, layer: str, plain: Tensor) -> object:
        """What `ops` takes for the matrix of a layer such as "language.blocks.0.down"."""
        return plain

    def plain_weight(self, layer: str, converted: Any) -> Tensor:
        """The matrix that a result of `weight` stands for, in any dtype and with any padding.

        The start-up check uses it where another policy holds this matrix only as `converted`.
        """
        matrix: Tensor = converted
        return matrix

    def bias(self, layer: str, plain: Tensor) -> Tensor:
        return plain

    def ops(self, below: Ops, target: Target, choice: Choice) -> Ops:
        """`choice` is what tuning took from `candidates`, or empty."""
        return below

    def candidates(self, target: Target, stage: Stage, batch: int) -> Mapping[str, Sequence[Any]]:
        """By operation, the forms that tuning should time, the likeliest first."""
        return {}

    def is_too_large(self, error: Exception) -> bool:
        """Whether `error` says only that a candidate does not fit this device."""
        return False
