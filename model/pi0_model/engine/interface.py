"""An engine as its callers see it. Importing this does not import torch."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from pi0_model.normalization import Floats
from pi0_model.transforms import ModelInput


class StageTimes(NamedTuple):
    vision_ms: float
    prefix_ms: float
    denoise_ms: float


class Result(NamedTuple):
    actions: Floats  # [len(items), horizon, action width], normalised
    times: StageTimes


class Runner(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def batch_sizes(self) -> Sequence[int]:
        """Ascending. Any other batch costs as much as the next size up."""

    def run(self, items: Sequence[ModelInput]) -> Result: ...

    def check_device(self) -> None:
        """After a failed run: raise if no later one can succeed either."""
