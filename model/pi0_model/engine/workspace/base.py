"""The inputs, the vision stage and the prefix stage, which every kind of policy has."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from pi0_model.backends.backend import Stage
from pi0_model.checkpoint.store import Share, TensorStore
from pi0_model.engine.buckets import Bucket
from pi0_model.engine.workspace.transfers import Canvases, Input
from pi0_model.network.ops import Ops
from pi0_model.sampling.decoding import Decoder
from pi0_model.sampling.flow import Sampler
from pi0_model.sampling.passes import Features, Trace
from pi0_model.transforms import ModelInput

_LOUD_VALUE = 1e4


class Workspace(ABC):
    """Every value that crosses a stage lives here, outside the graphs' shared memory pool."""

    def __init__(
        self, sampler: Sampler | Decoder, largest: Bucket, others: Sequence[Input]
    ) -> None:
        """`others` are the last stage's inputs, which `_other_values` fills."""
        self.sampler, self._others, image_size = sampler, others, sampler.recipe.image_size
        self._longest_text = largest.text
        self.padding_token = 0  # masked, so any gives the same result
        sizes, device = sampler.model.sizes, sampler.device
        self._image_tokens = sizes.vision.tokens
        batch, images = largest.batch, largest.batch * largest.cameras
        self._black_slots = sampler.recipe.black_slots
        self._pixels = torch.zeros(images, image_size, image_size, 3, device=device)
        # One is painted while the device still reads the other.
        self._canvases = [Canvases(self._pixels), Canvases(self._pixels)]
        self._painting = threading.Lock()
        self._text = Input(device, torch.int64, batch, largest.text)
        self._counts = Input(device, torch.int64, 2, batch)  # image tokens; all prefix tokens
        self._features = torch.zeros(
            images * self._image_tokens, sizes.language.width, dtype=sampler.dtype, device=device
        )
        # With black slots every camera is required, so all buckets have this layout.
        self._features_by_slot = self._features.view(batch, largest.cameras, self._image_tokens, -1)
        self._cache = sampler.new_cache(batch, self._slots(largest.cameras))
        self._shares: list[Share] = []

    def share_buffers(self, store: TensorStore) -> None:
        """Use the large buffers of other workspaces, where their shapes are equal.

        A batch writes all that it reads from them, so it only must not overlap another's batch.
        """

        def shared(role: str, own: Tensor) -> Tensor:
            self._shares.append(store.add((role, own.shape, own.dtype, own.device), own))
            buffer: Tensor = self._shares[-1].value
            return buffer

        self._pixels, self._cache = shared("pixels", self._pixels), shared("cache", self._cache)
        if not self._black_slots:  # whose features stay from one batch to the next
            self._features = shared("features", self._features)
            self._features_by_slot = self._features.view_as(self._features_by_slot)

    def prefetch_images(self, items: Sequence[ModelInput], bucket: Bucket) -> None:
        """Paint ahead of `load_images`, from any thread. It makes no call to the device."""
        with self._painting:
            self._paint(items, bucket)

    def load_images(self, items: Sequence[ModelInput], bucket: Bucket) -> None:
        """Places that no image fills keep older pixels, whose features are never gathered."""
        with self._painting:
            canvases = self._canvases[0]
            self._paint(items, bucket)
            canvases.painted.clear()
            self._canvases.reverse()
        used = len(items) * len(self._camera_slots(bucket.cameras))
        self._pixels[:used].copy_(canvases.host[:used], non_blocking=True)

    def _paint(self, items: Sequence[ModelInput], bucket: Bucket) -> None:
        rows = [[item.images[i] for i in self._camera_slots(len(item.images))] for item in items]
        self._canvases[0].paint(rows, len(self._camera_slots(bucket.cameras)))

    def _camera_slots(self, slots: int) -> list[int]:
        return [slot for slot in range(slots) if slot not in self._black_slots]

    def load_rest(self, items: Sequence[ModelInput]) -> None:
        small = (self._text, self._counts, *self._others)
        for buffer in small:
            buffer.array.fill(self.padding_token if buffer is self._text else 0)
        for row, item in enumerate(items):
            self._text.array[row, : len(item.tokens)] = item.tokens
            self._counts.array[:, row] = item.counts(self._image_tokens)
            for buffer, values in zip(self._others, self._other_values(item), strict=False):
                buffer.array[row] = values
        for buffer in small:
            buffer.upload()

    def shape(self, stage: Stage, bucket: Bucket) -> tuple[object, ...]:
        """What the method of that name takes before `ops`. Buckets that agree share a graph."""
        batch, cameras, _ = bucket
        images = batch * len(self._camera_slots(cameras))
        return {"vision": (images,), "prefix": (bucket,), "denoise": (batch, cameras)}[stage]

    def encode_black_slots(self, ops: Ops) -> None:
        """Once, since their features never change."""
        if self._black_slots:
            black = self.sampler.encode_images(torch.zeros_like(self._pixels[:1]), ops)
            self._features_by_slot[:, list(self._black_slots)] = black

    def vision(self, images: int, ops: Ops) -> None:
        features = self.sampler.encode_images(self._pixels[:images], ops)
        if not self._black_slots:
            self._features[: len(features)] = features
            return
        _, slots, tokens, width = self._features_by_slot.shape
        camera_slots = self._camera_slots(slots)
        by_camera = features.view(-1, len(camera_slots), tokens, width)
        for camera, slot in enumerate(camera_slots):
            self._features_by_slot[: len(by_camera), slot] = by_camera[:, camera]

    def prefix(self, bucket: Bucket, ops: Ops) -> None:
        self._fill_prefix(bucket, ops)

    def _fill_prefix(self, bucket: Bucket, ops: Ops) -> Tensor:
        batch, cameras, text = bucket
        features, counts = (
            self._features[: batch * cameras * self._image_tokens],
            self._counts.tensor,
        )
        tokens = self.sampler.join_prefix(
            features, self._text.tensor[:batch, :text], counts[:, :batch]
        )
        return self.sampler.fill_prefix(
            tokens, counts[1, :batch], self._cache_for(batch, cameras), ops
        )

    @abstractmethod
    def denoise(self, batch: int, cameras: int, ops: Ops, steps: int | None = None) -> None:
        """Or decode. It is repeated while `unfinished`. `steps` cuts it short."""

    def unfinished(self, batch: int) -> bool:
        return False

    def usual_work(self) -> float:
        """What the last stage takes for a real observation, over what it has just taken."""
        return 1.0

    @abstractmethod
    def outputs(self, count: int) -> NDArray[Any]:
        """Waits for the stages before it."""

    @abstractmethod
    def forced(self, expected: Sequence[Trace]) -> AbstractContextManager[None]:
        """Meanwhile, each row of a batch is held to the course that its trace took.

        An error in between leaves the workspace unfit to serve. Cleaning up would call a device
        that may have faulted, and hide that error behind another.
        """

    def exchange_features(self, bucket: Bucket, expected: Sequence[Trace]) -> list[Features]:
        """Return each row's image features, and leave the expected ones in their place.

        The prefix is then judged alone. Black slots keep the plain path's features from here on.
        """
        used = self._features[: bucket.batch * bucket.cameras * self._image_tokens]
        by_row, taken = used.view(bucket.batch, bucket.cameras, self._image_tokens, -1), []
        for row, trace in zip(by_row, expected, strict=False):
            plain = trace.features
            values = row[: len(plain.values)]
            taken.append(plain._replace(values=values.clone()))
            values.copy_(plain.values)
        return taken

    def exchange_prefixes(self, bucket: Bucket, expected: Sequence[Trace]) -> list[Tensor]:
        """Return each row's keys and values, and leave the expected ones in their place.

        The last stage is then judged alone, however much it would magnify an error in the cache.
        The slots after them get values so large that a wrong mask shows.
        """
        cache, taken = self._cache_for(bucket.batch, bucket.cameras), []
        for row, trace in enumerate(expected):
            length = trace.cache.shape[2]
            prefix = self.sampler.cached_prefix(cache, row, length)
            taken.append(prefix.clone())
            prefix.copy_(trace.cache)
            cache[:, 1, row, self.sampler.suffix_slots + length :].fill_(_LOUD_VALUE)
        return taken

    def traces(
        self, features: Sequence[Features], prefixes: Sequence[Tensor], outputs: NDArray[Any]
    ) -> list[Trace]:
        """Of the batch that has just run."""
        return [
            Trace(features[row], prefix, self._states(row), torch.from_numpy(outputs[row]))
            for row, prefix in enumerate(prefixes)
        ]

    def clear_cache(self) -> None:
        self._cache.zero_()

    @abstractmethod
    def _states(self, row: int) -> Tensor:
        """A copy, for `Trace.states`."""

    @abstractmethod
    def _other_values(self, item: ModelInput) -> Iterable[Any]: ...

    def _slots(self, cameras: int) -> int:
        # Enough for the longest text, so that all text lengths share one denoising graph.
        slots = self.sampler.suffix_slots + cameras * self._image_tokens + self._longest_text
        return -(-(slots + self.sampler.generated_slots) // 8) * 8

    def _cache_for(self, batch: int, cameras: int) -> Tensor:
        depth, pair, _, _, head_dim = self._cache.shape
        shape = torch.Size([depth, pair, batch, self._slots(cameras), head_dim])
        return self._cache.flatten()[: shape.numel()].view(shape)
