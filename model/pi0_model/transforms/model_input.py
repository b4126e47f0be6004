"""One observation, as the engine takes it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pi0_model.transforms.normalization import Floats
from pi0_model.transforms.rtc import Guide


@dataclass(frozen=True)
class Image:
    """A resized frame [height, width, 3] in 0..255, and the square that it is centred on."""

    pixels: NDArray[Any]
    side: int
    border: float  # on the model's scale

    @property
    def canvas_shape(self) -> tuple[int, int, int]:
        return self.side, self.side, 3

    def paint(self, canvas: Floats) -> None:
        height, width, _ = self.pixels.shape
        if (height, width) != (self.side, self.side):
            canvas.fill((self.border + 1) * 127.5)
        top, left = (self.side - height) // 2, (self.side - width) // 2
        canvas[top : top + height, left : left + width] = self.pixels


@dataclass(frozen=True)
class ModelInput:
    images: tuple[Image, ...]  # the cameras that are present, in model order
    tokens: NDArray[np.int64]
    state: Floats  # [state width], normalised and padded
    noise: Floats  # [horizon, action width]
    anchor: NDArray[Any]  # the state that relative actions start from
    guide: Guide | None = None
    stop_token: int = 0  # for π0-FAST

    def counts(self, tokens_per_image: int) -> tuple[int, int]:
        """The prefix's image tokens, and all of its tokens."""
        image_tokens = len(self.images) * tokens_per_image
        return image_tokens, image_tokens + len(self.tokens)
