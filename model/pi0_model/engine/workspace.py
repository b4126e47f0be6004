"""The sampler's stages over preallocated buffers. The same code on every device."""

import threading
from collections.abc import Sequence

import torch
from torch import Tensor

from pi0_model.engine.buckets import Bucket
from pi0_model.network.ops import Ops
from pi0_model.network.siglip import RunVisionBlock, VisionBlock
from pi0_model.normalization import Floats
from pi0_model.sampling import Flow, Sampler
from pi0_model.transforms import Image, ModelInput


class _Input:
    """A device tensor, and the pinned numpy array that it is filled from."""

    def __init__(self, device: torch.device, dtype: torch.dtype, *shape: int) -> None:
        self._host = torch.zeros(shape, dtype=dtype, pin_memory=device.type == "cuda")
        self.array = self._host.numpy()
        self.tensor = self._host.to(device)

    def upload(self) -> None:
        if self.tensor.is_cuda:
            self.tensor.copy_(self._host, non_blocking=True)


class _Canvases:
    """Pinned pixels for one batch. An image that is in its place already is not painted again."""

    def __init__(self, like: Tensor) -> None:
        self.host = torch.zeros(like.shape, dtype=like.dtype, pin_memory=like.is_cuda)
        self._array = self.host.numpy()
        self.painted: dict[int, Image] = {}

    def paint(self, items: Sequence[ModelInput], cameras: int) -> None:
        for row, item in enumerate(items):
            for index, image in enumerate(item.images, row * cameras):
                if self.painted.get(index) is not image:
                    image.paint(self._array[index])
                    self.painted[index] = image


class Workspace:
    """Every value that crosses a stage lives here, outside the graphs' shared memory pool."""

    def __init__(self, sampler: Sampler, largest: Bucket, image_size: int) -> None:
        self.sampler = sampler
        self._longest_text = largest.text
        sizes, device = sampler.model.sizes, sampler.device
        self._image_tokens = sizes.vision.tokens
        batch, images = largest.batch, largest.batch * largest.cameras
        chunk = (batch, sampler.horizon, sizes.action_width)
        self._pixels = torch.zeros(images, image_size, image_size, 3, device=device)
        # One is painted while the device still reads the other.
        self._canvases = [_Canvases(self._pixels), _Canvases(self._pixels)]
        self._painting = threading.Lock()
        self._text = _Input(device, torch.int64, batch, largest.text)
        self._counts = _Input(device, torch.int64, 2, batch)  # image tokens; all prefix tokens
        self._flow = [
            _Input(device, torch.float32, *shape)
            for shape in (chunk, (batch, sizes.state_width), chunk, chunk[:2])
        ]
        self._actions = torch.zeros(chunk, device=device)
        self._features = torch.zeros(
            images * self._image_tokens, sizes.language.width, dtype=sampler.dtype, device=device
        )
        self._cache = sampler.new_cache(batch, self._slots(largest.cameras))

    def stage_images(self, items: Sequence[ModelInput], bucket: Bucket) -> None:
        """Paint ahead of `load_images`, from any thread. It makes no call to the device."""
        with self._painting:
            self._canvases[0].paint(items, bucket.cameras)

    def load_images(self, items: Sequence[ModelInput], bucket: Bucket) -> None:
        """Places that no image fills keep older pixels, whose features are never gathered."""
        with self._painting:
            canvases = self._canvases[0]
            canvases.paint(items, bucket.cameras)
            canvases.painted.clear()
            self._canvases.reverse()
        used = len(items) * bucket.cameras
        self._pixels[:used].copy_(canvases.host[:used], non_blocking=True)

    def load_rest(self, items: Sequence[ModelInput]) -> None:
        small = (self._text, self._counts, *self._flow)
        for buffer in small:
            buffer.array.fill(0)
        for row, item in enumerate(items):
            self._text.array[row, : len(item.tokens)] = item.tokens
            self._counts.array[:, row] = item.counts(self._image_tokens)
            given = (item.noise, item.state, *(item.guide or ()))
            for buffer, values in zip(self._flow, given, strict=False):
                buffer.array[row] = values
        for buffer in small:
            buffer.upload()

    def vision(self, images: int, run_block: RunVisionBlock = VisionBlock.forward) -> None:
        features = self.sampler.encode_images(self._pixels[:images], run_block)
        self._features[: len(features)] = features

    def prefix(self, bucket: Bucket, ops: Ops) -> None:
        batch, cameras, text = bucket
        features, counts = (
            self._features[: batch * cameras * self._image_tokens],
            self._counts.tensor,
        )
        tokens = self.sampler.join_prefix(
            features, self._text.tensor[:batch, :text], counts[:, :batch]
        )
        self.sampler.fill_prefix(tokens, counts[1, :batch], self._cache_for(batch, cameras), ops)

    def denoise(self, batch: int, cameras: int, ops: Ops, steps: int | None = None) -> None:
        flow = Flow(*(buffer.tensor[:batch] for buffer in self._flow))
        lengths, cache = self._counts.tensor[1, :batch], self._cache_for(batch, cameras)
        self._actions[:batch] = self.sampler.denoise(flow, lengths, cache, ops, steps)

    def actions(self, count: int) -> Floats:
        """Waits for the stages before it."""
        return self._actions[:count].to("cpu", copy=True).numpy()

    def _slots(self, cameras: int) -> int:
        # Room for the longest text, so that all text lengths share one denoising graph.
        slots = self.sampler.suffix_slots + cameras * self._image_tokens + self._longest_text
        return -(-slots // 8) * 8

    def _cache_for(self, batch: int, cameras: int) -> Tensor:
        depth, pair, _, _, head_dim = self._cache.shape
        shape = torch.Size([depth, pair, batch, self._slots(cameras), head_dim])
        return self._cache.flatten()[: shape.numel()].view(shape)
