"""From demonstrations in robot units to tensors, through the transforms that serving uses."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from pi0_model.errors import ObservationError
from pi0_model.transforms import ModelInput, Transforms


class Example(NamedTuple):
    images: Mapping[str, NDArray[Any]]  # RGB in 0..255, fitted to the recipe's image_size
    state: ArrayLike
    prompt: str
    actions: ArrayLike  # [horizon, action_dim], in robot units


class Batch(NamedTuple):
    pixels: Tensor  # [batch * cameras, side, side, 3]
    text: Tensor  # [batch, tokens]
    counts: Tensor  # [2, batch]: image tokens, then all prefix tokens
    state: Tensor  # [batch, state width]
    actions: Tensor  # [batch, horizon, action width], normalised


def collate(examples: Sequence[Example], transforms: Transforms, device: torch.device) -> Batch:
    unused_noise = np.zeros(transforms.noise_shape, np.float32)
    items = [_prepare(example, transforms, unused_noise) for example in examples]
    actions = [
        transforms.training_target(np.asarray(example.actions, np.float32), item.anchor)
        for example, item in zip(examples, items, strict=True)
    ]
    return stack(items, np.stack(actions), transforms.sizes.vision.tokens, device)


def stack(
    items: Sequence[ModelInput], actions: NDArray[Any], image_tokens: int, device: torch.device
) -> Batch:
    cameras, canvas = max(len(item.images) for item in items), items[0].images[0].canvas_shape
    pixels = np.zeros((len(items), cameras, *canvas), np.float32)
    text = np.zeros((len(items), max(len(item.tokens) for item in items)), np.int64)
    counts = np.zeros((2, len(items)), np.int64)
    for row, item in enumerate(items):
        for camera, image in enumerate(item.images):
            image.paint(pixels[row, camera])
        text[row, : len(item.tokens)] = item.tokens
        counts[:, row] = item.counts(image_tokens)
    arrays = pixels.reshape(-1, *canvas), text, counts, np.stack([i.state for i in items]), actions
    return Batch(*(torch.from_numpy(array).to(device) for array in arrays))


def _prepare(example: Example, transforms: Transforms, noise: NDArray[np.float32]) -> ModelInput:
    side, frames = transforms.recipe.image_size, []
    cameras = transforms.cameras.match(example.images)
    # Serving would leave such a camera out, though the saved weights had come to rely on it.
    if empty := [c.key for c in transforms.recipe.cameras if c.use == "empty" and c.key in cameras]:
        raise ObservationError(
            f"the recipe's cameras {empty} are empty, so robots will not send them. Leave them "
            'out, or give them "use": "optional" in a recipe_file'
        )
    for name in cameras.values():
        frame = np.asarray(example.images[name])
        if frame.shape[2:] != (3,) or max(frame.shape[:2]) not in (side - 1, side):
            raise ObservationError(
                f"the frame of camera {name!r} has shape {frame.shape}; expected (height, width, "
                f"3) with a long side of {side}, as pi0_client.frames.resize gives"
            )
        if frame.dtype.kind == "f" and 0 < frame.max() <= 1:
            raise ObservationError(f"the frame of camera {name!r} is in 0..1; expected 0..255")
        frames.append(frame)
    return transforms.prepare(frames, np.asarray(example.state, np.float32), example.prompt, noise)
