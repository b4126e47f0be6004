"""From what a robot's code passes to an InferRequest."""

import io
from collections.abc import Mapping
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pi0_client.errors import InvalidObservation
from pi0_client.frames import as_array, as_pixels, packed, resize, side_by_side
from pi0_client.wire.matrices import write_matrix
from pi0_client.wire.names import Joints, in_order
from pi0_client.wire.replies import Description
from pi0_proto import policy_pb2 as pb


def check_names(images: Mapping[str, Any]) -> None:
    if not isinstance(images, Mapping) or not all(isinstance(name, str) for name in images):
        raise InvalidObservation("images must be a dict from camera names to frames")


def read_frames(images: Mapping[str, Any]) -> dict[str, NDArray[np.uint8]]:
    check_names(images)
    return {name: as_pixels(frame, name) for name, frame in images.items()}


def read_state(state: ArrayLike) -> NDArray[np.float32]:
    array = as_array(() if state is None else state, "the state")  # some policies read none
    if array.ndim != 1:
        raise InvalidObservation(f"the state must be one vector, but has shape {array.shape}")
    with np.errstate(over="ignore"):  # the server refuses the infinity
        return array.astype(np.float32)


def order_state(state: Joints, description: Description) -> ArrayLike:
    if isinstance(state, Mapping):
        return in_order(state, description.state_keys, "the state")
    return state


def build_request(
    description: Description,
    frames: Mapping[str, NDArray[np.uint8]],
    state: NDArray[np.float32],
    prompt: str,
    *,
    bgr: bool,
    jpeg_quality: int | None,
) -> pb.InferRequest:
    if not isinstance(prompt, str):
        raise InvalidObservation(f"the prompt must be a str, not {type(prompt).__name__}")
    request = pb.InferRequest(state=state.tolist())
    try:
        request.prompt = prompt
        messages = [request.frames.add(camera=name) for name in frames]
    except ValueError as error:
        raise InvalidObservation(f"the prompt or a camera's name is not text: {error}") from error
    side, rule = description.image_size, description.resize_rule
    # A small frame is left to the server, which needs no rounding. So is an unknown rule.
    large = [n for n, f in frames.items() if max(f.shape[:2]) > side and rule != "unspecified"]
    jobs = [partial(resize, frames[name], side, rule) for name in large]
    resized = dict(zip(large, side_by_side(jobs, rule == "pillow_bilinear"), strict=True))
    for message, (name, pixels) in zip(messages, frames.items(), strict=True):
        pixels, message.resized = resized.get(name, pixels), name in resized
        pixels = pixels if pixels.dtype == np.uint8 else np.rint(pixels).astype(np.uint8)
        write_frame(message, pixels[..., ::-1] if bgr else pixels, jpeg_quality)
    return request


def set_randomness(request: pb.InferRequest, noise: ArrayLike | None, seed: int | None) -> None:
    if noise is not None and seed is not None:
        raise InvalidObservation("pass noise or seed, not both")
    if noise is not None:
        array = as_array(noise, "the noise")
        if array.ndim != 2:
            raise InvalidObservation(f"the noise has shape {array.shape}, not (horizon, noise_dim)")
        write_matrix(request.noise, array)
    if seed is not None:
        if not isinstance(seed, Integral) or not 0 <= int(seed) < 2**64:
            raise InvalidObservation(f"the seed must be an integer in 0..2**64 - 1, not {seed!r}")
        request.seed = int(seed)


def set_leftover(request: pb.InferRequest, leftover: ArrayLike, delay_steps: int) -> None:
    array = as_array(leftover, "the leftover")
    if array.ndim != 2:
        raise InvalidObservation(f"the leftover has shape {array.shape}, not (steps, action_dim)")
    if not isinstance(delay_steps, Integral) or not 0 <= delay_steps <= len(array):
        raise InvalidObservation(
            f"delay_steps must be an integer from 0 to the leftover's {len(array)} rows, not "
            f"{delay_steps!r}"
        )
    if len(array):
        write_matrix(request.leftover.actions, array)
        request.leftover.delay_steps = delay_steps


def write_frame(
    message: pb.Frame, pixels: NDArray[np.uint8], jpeg_quality: int | None = None
) -> None:
    if jpeg_quality is None:
        message.raw.height, message.raw.width, _ = pixels.shape
        message.raw.rgb = packed(pixels).tobytes()
        return
    from PIL import Image  # slow to import, and seldom needed

    file = io.BytesIO()
    Image.fromarray(packed(pixels)).save(file, "JPEG", quality=jpeg_quality)
    message.encoded = file.getvalue()
