"""Camera frames: reading what callers pass, and the resize rules that the server shares."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from pi0_client.errors import InvalidObservation

T = TypeVar("T")


def as_array(value: Any, what: str) -> NDArray[Any]:
    if hasattr(value, "detach"):  # a torch tensor, on any device
        value = value.detach().cpu()
        value = value.float() if value.is_floating_point() else value
    try:
        array = np.asarray(value)
    except (TypeError, ValueError) as error:
        raise InvalidObservation(f"{what} is not an array of numbers: {error}") from error
    if array.dtype.kind not in "uif":
        raise InvalidObservation(
            f"{what} must be an array of numbers, not {type(value).__name__} of {array.dtype}"
        )
    return array


def as_frame_array(frame: Any, camera: str) -> NDArray[Any]:
    if getattr(frame, "mode", None) in ("L", "P", "CMYK", "YCbCr", "HSV", "LAB"):
        frame = frame.convert("RGB")
    return as_array(frame, f"the frame of camera {camera!r}")


def as_pixels(frame: Any, camera: str) -> NDArray[np.uint8]:
    """[height, width, 3] from an array, tensor or PIL image, with channels first or last."""
    what, array = f"the frame of camera {camera!r}", as_frame_array(frame, camera)
    if array.ndim == 3 and array.shape[2] not in (3, 4) and array.shape[0] in (3, 4):
        array = array.transpose(1, 2, 0)
    if array.ndim != 3 or array.shape[2] not in (3, 4) or array.size == 0:
        raise InvalidObservation(f"{what} has shape {array.shape}, expected (height, width, 3)")
    array = array[..., :3]
    if array.dtype == np.uint8:
        return array
    low, high = array.min(), array.max()
    if array.dtype.kind == "f" and -1e-3 <= low <= high <= 1 + 1e-3:
        array = np.rint(array * np.float32(255))
    elif not (array.dtype.kind == "i" and 0 <= low <= high <= 255):  # such as from nested lists
        raise InvalidObservation(
            f"{what} is {array.dtype} in {low:g}..{high:g}, expected uint8, or floats in 0..1"
        )
    return array.astype(np.uint8)


def packed(pixels: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Contiguous. Copying colour by colour is several times quicker than numpy's own way."""
    if pixels.flags.c_contiguous:
        return pixels
    copy = np.empty(pixels.shape, np.uint8)
    for colour in range(3):
        copy[..., colour] = pixels[..., colour]
    return copy


def side_by_side(jobs: Sequence[Callable[[], T]], worthwhile: bool) -> list[T]:
    """Pillow lets other threads run while it resizes."""
    if len(jobs) < 2 or not worthwhile:
        return [job() for job in jobs]
    with ThreadPoolExecutor(len(jobs) - 1) as threads:
        others = [threads.submit(job) for job in jobs[1:]]
        return [jobs[0](), *(other.result() for other in others)]


def fitted_shape(height: int, width: int, side: int) -> tuple[int, int]:
    # In this order, as in training: for some sizes the long side comes out one short of `side`.
    ratio = max(width / side, height / side)
    fitted = int(height / ratio), int(width / ratio)
    if 0 in fitted:
        raise InvalidObservation(f"a frame of {height}x{width} is too narrow to fit {side} pixels")
    return fitted


def resize(pixels: NDArray[np.uint8], side: int, rule: str = "bilinear") -> NDArray[Any]:
    """Fit a frame inside a square. "bilinear" has no antialiasing and no rounding."""
    if pixels.shape[2:] != (3,):
        raise InvalidObservation(f"the frame has shape {pixels.shape}, expected (height, width, 3)")
    shape = fitted_shape(pixels.shape[0], pixels.shape[1], side)
    if shape == pixels.shape[:2]:
        return pixels
    if rule == "pillow_bilinear":
        return _resize_with_pillow(pixels, shape)
    used, above, below, down, left, right, across = _sampling(*pixels.shape[:2], *shape)
    # Only the sampled pixels become floats, so the cost hardly grows with the frame.
    rows: NDArray[Any] = packed(pixels[used]).reshape(len(used), -1)
    rows = _blend(rows.take(left, 1), rows.take(right, 1), across)
    return _blend(rows[above], rows[below], down).reshape(*shape, 3)


def _resize_with_pillow(pixels: NDArray[np.uint8], shape: tuple[int, int]) -> NDArray[np.uint8]:
    from PIL import Image  # slow to import, and not every checkpoint needs it

    if pixels[..., 0].flags.c_contiguous:  # channels first: Pillow interleaves them quickest
        image = Image.merge("RGB", [Image.fromarray(pixels[..., colour]) for colour in range(3)])
    else:
        image = Image.fromarray(packed(pixels))
    return np.asarray(image.resize(shape[::-1], Image.Resampling.BILINEAR))


@lru_cache(16)
def _sampling(height: int, width: int, new_height: int, new_width: int) -> list[NDArray[Any]]:
    above, below, down = _neighbours(height, new_height)
    left, right, across = _neighbours(width, new_width)
    used = np.union1d(above, below)
    return [
        *(used, used.searchsorted(above), used.searchsorted(below), down[:, None]),
        *((3 * columns[:, None] + np.arange(3)).ravel() for columns in (left, right)),
        np.repeat(across, 3),
    ]


def _neighbours(size: int, fitted: int) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    centres = np.maximum((np.arange(fitted) + 0.5) * (size / fitted) - 0.5, 0)
    before = centres.astype(np.intp)
    return before, np.minimum(before + 1, size - 1), (centres - before).astype(np.float32)


def _blend(start: NDArray[Any], stop: NDArray[Any], share: NDArray[Any]) -> NDArray[np.float32]:
    blended = stop.astype(np.float32, copy=False)  # always a temporary of the caller's
    blended -= start
    blended *= share
    blended += start
    return blended
