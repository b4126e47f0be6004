"""The sampler's stages over preallocated buffers. The same code on every device."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pi0_model.engine.buckets import Bucket
from pi0_model.network.ops import Ops
from pi0_model.network.siglip import RunVisionBlock, VisionBlock
from pi0_model.normalization import Floats
from pi0_model.sampling import Sampler
from pi0_model.transforms import ModelInput


class _Transfer:
    """A device tensor and the numpy array that it is copied from or to. One memory on a CPU."""

    def __init__(self, device: torch.device, dtype: torch.dtype, *shape: int) -> None:
        self._host = torch.zeros(shape, dtype=dtype, pin_memory=device.type == "cuda")
        self.array = self._host.numpy()
        self.tensor = self._host.to(device)

    def upload(self, start: int = 0, stop: int | None = None) -> None:
        if self.tensor.is_cuda:
            self.tensor[start:stop].copy_(self._host[start:stop], non_blocking=True)

    def download(self, rows: int) -> Floats:
        if self.tensor.is_cuda:
            self._host[:rows].copy_(self.tensor[:rows])  # waits for the stages before it
        return self.array[:rows].copy()


class Workspace:
    """Every value that crosses a stage lives here, outside the graphs' shared memory pool."""

    def __init__(self, sampler: Sampler, largest: Bucket, image_size: int) -> None:
        self.sampler = sampler
        self._longest_text = largest.text
        sizes, device = sampler.model.sizes, sampler.device
        self._image_tokens = sizes.vision.tokens
        batch, images = largest.batch, largest.batch * largest.cameras
        chunk = (batch, sampler.horizon, sizes.action_width)
        self._pixels = _Transfer(device, torch.float32, images, image_size, image_size, 3)
        self._text = _Transfer(device, torch.int64, batch, largest.text)
        self._counts = _Transfer(device, torch.int64, 2, batch)  # image tokens; all prefix tokens
        self._state = _Transfer(device, torch.float32, batch, sizes.state_width)
        self._noise = _Transfer(device, torch.float32, *chunk)
        self._actions = _Transfer(device, torch.float32, *chunk)
        self._features = torch.zeros(
            images * self._image_tokens, sizes.language.width, dtype=sampler.dtype, device=device
        )
        self._cache = sampler.new_cache(batch, self._slots(largest.cameras))

    def load_images(self, items: Sequence[ModelInput], bucket: Bucket) -> None:
        """Places that no image fills keep older pixels, whose features are never gathered."""
        for row, item in enumerate(items):
            start = row * bucket.cameras
            for index, image in enumerate(item.images, start):
                image.paint(self._pixels.array[index])
            self._pixels.upload(start, start + len(item.images))

    def load_rest(self, items: Sequence[ModelInput]) -> None:
        small = (self._text, self._counts, self._state, self._noise)
        for transfer in small:
            transfer.array.fill(0)
        for row, item in enumerate(items):
            image_tokens = len(item.images) * self._image_tokens
            self._text.array[row, : len(item.tokens)] = item.tokens
            self._counts.array[:, row] = image_tokens, image_tokens + len(item.tokens)
            self._state.array[row] = item.state
            self._noise.array[row] = item.noise
        for transfer in small:
            transfer.upload()

    def vision(self, images: int, run_block: RunVisionBlock = VisionBlock.forward) -> None:
        features = self.sampler.encode_images(self._pixels.tensor[:images], run_block)
        self._features[: len(features)] = features

    def prefix(self, bucket: Bucket, ops: Ops) -> None:
        batch, image_room = bucket.batch, bucket.cameras * self._image_tokens
        images = self._features[: batch * image_room].unflatten(0, (batch, image_room))
        text = self.sampler.model.embed_text(self._text.tensor[:batch, : bucket.text])
        tokens = torch.cat([images, text], dim=1)
        # Close the gap that absent cameras leave, so that each robot's tokens are one run.
        image_tokens, lengths = self._counts.tensor[:, :batch, None]
        position = torch.arange(tokens.shape[1], device=tokens.device)
        source = position + (position >= image_tokens) * (image_room - image_tokens)
        tokens = tokens.gather(1, source.clamp(max=len(position) - 1)[..., None].expand_as(tokens))
        tokens.masked_fill_((position >= lengths)[..., None], 0)
        self.sampler.fill_prefix(tokens, lengths[:, 0], self._cache_for(batch, bucket.cameras), ops)

    def denoise(self, batch: int, cameras: int, ops: Ops, steps: int | None = None) -> None:
        self._actions.tensor[:batch] = self.sampler.denoise(
            self._noise.tensor[:batch],
            self._state.tensor[:batch],
            self._counts.tensor[1, :batch],
            self._cache_for(batch, cameras),
            ops,
            steps,
        )

    def actions(self, count: int) -> Floats:
        return self._actions.download(count)

    def _slots(self, cameras: int) -> int:
        # Room for the longest text, so that all text lengths share one denoising graph.
        slots = self.sampler.suffix_slots + cameras * self._image_tokens + self._longest_text
        return -(-slots // 8) * 8

    def _cache_for(self, batch: int, cameras: int) -> Tensor:
        depth, pair, _, _, head_dim = self._cache.shape
        shape = torch.Size([depth, pair, batch, self._slots(cameras), head_dim])
        return self._cache.flatten()[: shape.numel()].view(shape)
