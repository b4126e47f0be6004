"""openpi's msgpack messages, as the requests and responses of our own protocol."""

import re
import reprlib
from typing import Any

import msgpack
import numpy as np
from numpy.typing import NDArray

from pi0_client.frames import as_array
from pi0_client.wire.requests import read_state
from pi0_model.errors import CameraError, ObservationError, PromptError, StateError
from pi0_model.recipe import Recipe, StatePart
from pi0_model.transforms import Transforms
from pi0_proto import policy_pb2 as pb
from pi0_server.policies.inputs import MAX_FRAMES, Incoming, check_frame_size

_STATE_KEYS = ("state", "observation/state", "observation.state")
_DTYPE = re.compile(r"[<>|=]?([biuf][1248]|[SU]\d{1,6})")
_MAX_ENTRIES = 4096  # of one list or map
_MAX_CONTAINERS = 1024  # Python objects take many times the bytes that msgpack gives them
_MAX_RESET_BYTES = 2**14
_STEERING_KEYS = ("prev_action_chunk", "inference_delay")


def replies_to_reset(message: bytes | bytearray) -> list[str] | None:
    """What its sender expects back, or None if it is no reset. There is no episode to forget."""
    if len(message) > _MAX_RESET_BYTES:
        return None
    try:
        fields = _unpack(message)
    except ObservationError:
        return None
    if isinstance(endpoint := fields.get("endpoint"), str) and endpoint == "reset":  # RoboArena
        return ["reset successful"]
    return [] if len(fields) == 1 and fields.get("reset") is True else None  # BEHAVIOR-1K


def read_observation(message: bytes | bytearray, transforms: Transforms) -> Incoming:
    observation, recipe = _unpack(message), transforms.recipe
    # kai0's robots send their whole last chunk, unshifted and in robot units, and its server takes
    # that for the normalised actions still to come. Other forks give the key yet other meanings.
    if steering := [key for key in _STEERING_KEYS if observation.get(key) is not None]:
        raise ObservationError(
            f"the observation has {steering}, but this port cannot steer by an earlier chunk: "
            "openpi's forks disagree on its units and its first step. For real-time chunking, use "
            "pi0_client.Controller, or InferRequest.leftover over gRPC"
        )
    request = pb.InferRequest(prompt=_prompt(observation, recipe))
    request.state.extend(_state(observation, recipe).tolist())
    arrays = {}
    for name, frame in _frames(observation, transforms).items():
        array = arrays[name] = as_array(frame, what := f"the frame of camera {name!r}")
        if array.ndim == 3:
            height, width = sorted(array.shape)[1:]
            check_frame_size(height, width, what)
        request.frames.add(camera=name)
    return Incoming(request, arrays)


def write_chunk(chunk: pb.Chunk) -> bytes:
    """Clients index every array by step, so the actions must be the only one."""
    actions, timings = chunk.actions, chunk.timings
    reply: dict[str, Any] = {
        "actions": {
            b"__ndarray__": True,
            b"data": np.array(actions.values, "<f8").tobytes(),
            b"dtype": "<f8",
            b"shape": [actions.rows, actions.columns],
        },
        "policy_timing": {"infer_ms": timings.vision_ms + timings.prefix_ms + timings.denoise_ms},
        "server_timing": {"infer_ms": timings.total_ms},
    }
    if chunk.zero_filled:
        reply["zero_filled"] = True
    return pack(reply)


def pack(value: dict[str, Any]) -> bytes:
    packed: bytes = msgpack.packb(value)
    return packed


def _unpack(message: bytes | bytearray) -> dict[Any, Any]:
    containers = 0

    def counted(container: Any) -> Any:
        nonlocal containers
        if (containers := containers + 1) > _MAX_CONTAINERS:
            raise ValueError(f"it has over {_MAX_CONTAINERS} lists and maps; send NumPy arrays")
        return _as_numpy(container) if isinstance(container, dict) else container

    try:
        observation = msgpack.unpackb(
            message, object_hook=counted, list_hook=counted, strict_map_key=False,
            max_array_len=_MAX_ENTRIES, max_map_len=_MAX_ENTRIES,
        )  # fmt: skip
    except (ValueError, TypeError, KeyError, OverflowError) as error:
        raise ObservationError(
            f"the message is no binary msgpack observation: {str(error)[:200]}"
        ) from error
    if not isinstance(observation, dict):
        raise ObservationError(f"the message is a {type(observation).__name__}, expected a map")
    return observation


def _as_numpy(fields: dict[Any, Any]) -> Any:
    if b"__npgeneric__" in fields:
        return fields[b"data"]
    if b"__ndarray__" not in fields:
        return fields
    code, shape = fields[b"dtype"], fields[b"shape"]
    if not (isinstance(code, str) and _DTYPE.fullmatch(code)):
        return np.empty(0, object)  # never interpreted, and harmless under a key that is not used
    if not all(type(side) is int and side >= 0 for side in shape):
        raise ValueError(f"an array has the shape {reprlib.repr(shape)}")
    return np.frombuffer(fields[b"data"], code).reshape(shape)


def _prompt(observation: dict[Any, Any], recipe: Recipe) -> str:
    prompt = observation.get("prompt", recipe.default_prompt)
    if isinstance(prompt, np.ndarray) and prompt.size == 1:
        prompt = prompt.item()
    if prompt is None:
        raise PromptError(
            "the observation has no 'prompt', and this policy has no default; "
            f"it has {_keys(observation)}"
        )
    if not isinstance(prompt, str | bytes):
        raise PromptError(f"the prompt must be text, not {type(prompt).__name__}")
    try:
        return (prompt if isinstance(prompt, bytes) else prompt.encode()).decode()
    except UnicodeError as error:
        raise PromptError(f"the prompt is not UTF-8: {error}") from error


def _state(observation: dict[Any, Any], recipe: Recipe) -> NDArray[np.float32]:
    if not recipe.reads_state:
        return np.zeros(0, np.float32)
    wholes = [[StatePart(key, recipe.state_dim)] for key in _STATE_KEYS]
    layouts = [parts for parts in (recipe.state_parts, *wholes) if parts]
    parts = next((p for p in layouts if any(part.key in observation for part in p)), layouts[0])
    vectors = []
    for part in parts:
        if part.key not in observation:
            raise StateError(f"the observation has no {part.key!r}; it has {_keys(observation)}")
        vector = np.atleast_1d(as_array(observation[part.key], repr(part.key)))
        if vector.shape != (part.size,):
            raise StateError(f"{part.key!r} has shape {vector.shape}, expected ({part.size},)")
        vectors.append(vector)
    return read_state(np.concatenate(vectors))


def _frames(observation: dict[Any, Any], transforms: Transforms) -> dict[str, Any]:
    """Under "images" every name must be a camera. Elsewhere, other keys are the robot's own."""
    cameras, slots = transforms.recipe.cameras, transforms.cameras
    nested = observation.get("images", {})
    if not (isinstance(nested, dict) and all(isinstance(name, str) for name in nested)):
        raise CameraError("'images' must be a map from camera names to frames")
    if len(nested) > MAX_FRAMES:
        raise CameraError(f"{len(nested)} frames; the limit is {MAX_FRAMES}")
    known = {name for camera in cameras for name in slots.names(camera)}
    frames = {name: value for name, value in observation.items() if name in known} | nested
    absent = (c for c in cameras if c.use in ("required", "optional"))
    if any(frames.keys().isdisjoint(slots.names(camera)) for camera in absent):
        # Then a frame under another key is a misnamed camera, which must not be masked in silence.
        frames |= {
            name: value
            for name, value in observation.items()
            if isinstance(name, str) and name != "images" and _holds_a_frame(value)
        }
    return {name: frames[name] for name in slots.match(frames).values()}


def _holds_a_frame(value: Any, axes: int = 0) -> bool:
    if isinstance(value, dict):
        return any(map(_holds_a_frame, value.values()))
    if isinstance(value, list) and value:
        return _holds_a_frame(value[0], axes + 1)
    return axes + np.ndim(value) >= 3


def _keys(observation: dict[Any, Any]) -> str:
    """With those one level down, which show an observation that is wrapped in another key."""
    names = [
        f"{key!r} (holding {list(value)[:16]})" if isinstance(value, dict) else repr(key)
        for key, value in list(observation.items())[:16]
    ]
    return f"the keys {', '.join(names)}"[:600] if names else "no keys"
