"""An engine as its callers see it. Importing this does not import torch."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray

from pi0_model.transforms import ModelInput

# `in_slice(work, seconds)` runs `work` on the engines' thread, between two batches, once that much
# time is to spare. It returns after that. To give up, it raises without running `work`.
InSlice = Callable[[Callable[[], None], float], object]


class StageTimes(NamedTuple):
    vision_ms: float
    prefix_ms: float
    denoise_ms: float  # or decoding


class Result(NamedTuple):
    actions: NDArray[Any]  # for each item, what `Transforms.decode` takes
    times: StageTimes


class Runner(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def max_batch(self) -> int: ...

    def cost(self, batch: int, cameras: int, tokens: int) -> float:
        """The seconds that `run` takes, as lately measured, with any padding."""

    def prefetch(self, items: Sequence[ModelInput]) -> None:
        """A hint, from any thread, that these will probably run next."""

    def run(self, items: Sequence[ModelInput]) -> Result: ...

    def check_device(self) -> None:
        """After a failed run: raise if no later one can succeed either."""
