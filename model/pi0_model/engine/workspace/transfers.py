"""Pinned host memory, through which values reach a device and come back."""

from collections.abc import Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from pi0_model.transforms import Image


class Input:
    """A device tensor, and the pinned numpy array that it is filled from."""

    def __init__(self, device: torch.device, dtype: torch.dtype, *shape: int) -> None:
        self._host = torch.zeros(shape, dtype=dtype, pin_memory=device.type == "cuda")
        self.array = self._host.numpy()
        self.tensor = self._host.to(device)

    def upload(self) -> None:
        if self.tensor.is_cuda:
            self.tensor.copy_(self._host, non_blocking=True)


class Output:
    """A device tensor's copy on the host. The stage makes it, so that it is part of the graph."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor
        self._host = _pinned_like(tensor) if tensor.is_cuda else torch.zeros_like(tensor)

    def download(self, rows: int) -> None:
        self._host[:rows].copy_(self._tensor[:rows], non_blocking=True)

    def read(self, rows: int) -> NDArray[Any]:
        """Waits for all the work before it."""
        if self._tensor.is_cuda:
            torch.cuda.current_stream(self._tensor.device).synchronize()
        return self._host.numpy(force=True)[:rows].copy()


class Canvases:
    """Pinned pixels for one batch. An image that is in its place already is not painted again."""

    def __init__(self, like: Tensor) -> None:
        self.host = _pinned_like(like)
        self._array = self.host.numpy()
        self.painted: dict[int, Image] = {}

    def paint(self, rows: Sequence[Sequence[Image]], places_in_row: int) -> None:
        for row, images in enumerate(rows):
            for index, image in enumerate(images, row * places_in_row):
                if self.painted.get(index) is not image:
                    image.paint(self._array[index])
                    self.painted[index] = image


def _pinned_like(tensor: Tensor) -> Tensor:
    return torch.zeros(tensor.shape, dtype=tensor.dtype, pin_memory=tensor.is_cuda)
