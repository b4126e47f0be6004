"""The static shapes that the engine runs. A request is padded to the nearest one."""

import itertools
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pi0_model.recipe import Recipe
from pi0_model.transforms import ModelInput

_TEXT_LENGTHS = (16, 32, 48, 64, 80, 96, 128, 160, 256, 384, 512, 768, 1024, 1536)


class Bucket(NamedTuple):
    batch: int
    cameras: int
    text: int

    @classmethod
    def of(cls, items: Sequence[ModelInput]) -> "Bucket":
        cameras = max(len(item.images) for item in items)
        return cls(len(items), cameras, max(len(item.tokens) for item in items))


@dataclass(frozen=True)
class Buckets:
    batches: tuple[int, ...]
    cameras: tuple[int, ...]
    texts: tuple[int, ...]
    slow: tuple[Bucket, ...] = ()  # passed over for a longer text, which is faster on this device

    @classmethod
    def covering(cls, recipe: Recipe, max_batch: int) -> "Buckets":
        longest = -(-recipe.longest_text // 8) * 8  # aligned rows keep products fast
        required = sum(camera.use == "required" for camera in recipe.cameras)
        black = len(recipe.black_slots)
        return cls(
            batches=(*(2**i for i in range((max_batch - 1).bit_length())), max_batch),
            cameras=tuple(
                black + n for n in range(max(required, 1), len(recipe.model_cameras) + 1)
            ),
            texts=(*(length for length in _TEXT_LENGTHS if length < longest), longest),
        )

    def largest_first(self) -> list[Bucket]:
        shapes = itertools.product(self.batches, self.cameras, self.texts)
        return [Bucket(*shape) for shape in shapes][::-1]

    def usual(self, recipe: Recipe) -> list[Bucket]:
        """For each batch size, the shape that tuning times."""
        cameras = sum(camera.use != "empty" for camera in recipe.model_cameras)
        cameras = max(cameras + len(recipe.black_slots), self.cameras[0])
        return [Bucket(batch, cameras, self.texts[len(self.texts) // 2]) for batch in self.batches]

    def nearest(self, batch: int, cameras: int, tokens: int) -> Bucket:
        batch = self.batches[bisect_left(self.batches, batch)]
        fitting = (Bucket(batch, cameras, text) for text in self.texts if text >= tokens)
        return next(bucket for bucket in fitting if bucket not in self.slow)
