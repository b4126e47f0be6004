"""From an InferRequest, which may hold anything, to the model's input."""

import contextlib
import io
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from pi0_client.frames import as_pixels, packed, resize, side_by_side
from pi0_model.errors import CameraError, FrameError, ObservationError
from pi0_model.recipe import Recipe
from pi0_model.transforms import ModelInput, Transforms
from pi0_model.transforms.normalization import Floats
from pi0_proto import policy_pb2 as pb

MAX_FRAMES = 64
MAX_FRAME_PIXELS = 4096 * 4096
_MAX_VALUES = 2**17  # above any state or chunk that a recipe allows


@dataclass
class Incoming:
    """A request as it came. Frames that came as arrays have only their names in the message."""

    request: pb.InferRequest
    arrays: Mapping[str, NDArray[Any]] = field(default_factory=dict)

    def drop_frames(self) -> None:
        """Frees them at once, whoever still refers to this."""
        self.request, self.arrays = pb.InferRequest(request_id=self.request.request_id), {}


class Observation(NamedTuple):
    model_input: ModelInput
    cameras: Collection[str]  # the keys of those that were sent
    far_state: list[int]


def is_quick(incoming: Incoming, side: int) -> bool:
    """Whether reading it takes less time than handing it to another thread would."""
    if incoming.arrays:
        return all(max(array.shape, default=0) == side for array in incoming.arrays.values())
    frames = incoming.request.frames
    return len(frames) <= MAX_FRAMES and all(
        frame.HasField("raw") and (frame.resized or max(frame.raw.height, frame.raw.width) == side)
        for frame in frames
    )


def count_pixels(incoming: Incoming) -> int:
    """From the frames' headers. One that has none is left for `read_request` to refuse."""
    count = sum(array.size // 3 for array in incoming.arrays.values())
    for frame in incoming.request.frames[:MAX_FRAMES]:
        count += frame.raw.height * frame.raw.width
        if frame.HasField("encoded"):
            with contextlib.suppress(Exception), _open(frame.encoded) as image:
                count += image.height * image.width
    return count


def read_request(
    incoming: Incoming, transforms: Transforms, earlier_cameras: Collection[str], in_parallel: bool
) -> Observation:
    request = incoming.request
    if len(request.frames) > MAX_FRAMES:
        raise ObservationError(f"{len(request.frames)} frames; the limit is {MAX_FRAMES}")
    cameras = transforms.cameras.match(frame.camera for frame in request.frames)
    if gone := [key for key in earlier_cameras if key not in cameras]:
        raise CameraError(
            f"the cameras {gone} were in this stream's earlier requests, but are missing now. "
            "To go on without them, open a new stream"
        )
    if not 0 <= request.deadline_ms < math.inf:
        raise ObservationError(f"deadline_ms must be 0 or more, not {request.deadline_ms}")
    leftover = request.leftover.actions
    frames = {frame.camera: frame for frame in request.frames}
    recipe = transforms.recipe
    jobs = [
        partial(_read_frame, frames[name], incoming.arrays.get(name), recipe)
        for name in cameras.values()
    ]
    by_pillow = recipe.image_resize == "pillow_bilinear" and in_parallel
    state = _read_floats(request.state, "the state")
    item = transforms.prepare(
        side_by_side(jobs, by_pillow),
        state,
        request.prompt,
        noise=_read_matrix(request.noise, "the noise") if request.HasField("noise") else None,
        seed=request.seed if request.HasField("seed") else None,
        leftover=_read_matrix(leftover, "the leftover")
        if leftover.rows or leftover.values
        else None,
        delay=request.leftover.delay_steps,
    )
    far_state = transforms.check_plausible(cameras, state, request.prompt, item)
    return Observation(item, cameras.keys(), far_state)


def _read_floats(values: Sequence[float], what: str) -> Floats:
    if len(values) > _MAX_VALUES:
        raise ObservationError(f"{what} has {len(values)} values; the limit is {_MAX_VALUES}")
    return np.fromiter(values, np.float32, len(values))


def _read_matrix(matrix: pb.Matrix, what: str) -> Floats:
    if len(matrix.values) != matrix.rows * matrix.columns:
        raise ObservationError(
            f"{what} has {len(matrix.values)} values for {matrix.rows} rows of {matrix.columns}"
        )
    return _read_floats(matrix.values, what).reshape(matrix.rows, matrix.columns)


def _read_frame(frame: pb.Frame, array: NDArray[Any] | None, recipe: Recipe) -> NDArray[Any]:
    what, side = f"the frame of camera {frame.camera!r}", recipe.image_size
    if array is not None:
        pixels = resize(as_pixels(array, frame.camera), side, recipe.image_resize)
        return packed(pixels) if pixels.dtype == np.uint8 else pixels
    if frame.WhichOneof("image") is None:
        raise FrameError(f"{what} has no image")
    pixels = _read_raw(frame.raw, what) if frame.HasField("raw") else _decode(frame.encoded, what)
    if not frame.resized:
        return resize(pixels, side, recipe.image_resize)
    if max(pixels.shape[:2]) not in (side - 1, side):
        raise FrameError(
            f"{what} is marked as resized, but is {pixels.shape[0]}x{pixels.shape[1]}; its long "
            f"side should be {side}"
        )
    return pixels


def _read_raw(raw: pb.RawImage, what: str) -> NDArray[np.uint8]:
    check_frame_size(raw.height, raw.width, what)
    pixels = np.frombuffer(raw.rgb, np.uint8)
    if pixels.size != raw.height * raw.width * 3:
        raise FrameError(
            f"{what} has {pixels.size} bytes, expected {raw.height} x {raw.width} x 3 of 8-bit RGB"
        )
    return pixels.reshape(raw.height, raw.width, 3)


def _open(data: bytes) -> Image.Image:
    return Image.open(io.BytesIO(data), formats=("JPEG", "PNG"))


def _decode(data: bytes, what: str) -> NDArray[np.uint8]:
    try:
        with _open(data) as image:
            check_frame_size(image.height, image.width, what)  # from the header, before decoding
            if image.mode.startswith(("I", "F")):
                raise FrameError(f"{what} is 16-bit grey, such as depth; expected 8-bit RGB")
            return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))
    except FrameError:
        raise
    except Image.DecompressionBombError:
        raise FrameError(f"{what} is past the limit of {MAX_FRAME_PIXELS} pixels") from None
    except Exception as error:  # Pillow's decoders raise many kinds
        raise FrameError(f"{what} is not a whole JPEG or PNG file") from error


def check_frame_size(height: int, width: int, what: str) -> None:
    if not 0 < height * width <= MAX_FRAME_PIXELS:
        raise FrameError(f"{what} is {height}x{width}; the limit is 1 to {MAX_FRAME_PIXELS} pixels")
