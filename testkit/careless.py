"""Clients that ask again as soon as they are answered, whatever that costs the robots."""

import itertools
from collections.abc import Callable, Iterator
from functools import cache

import numpy as np

from pi0_proto import policy_pb2 as pb
from testkit import wire

CAMERAS = ("cam_high", "cam_left_wrist", "cam_right_wrist")


@cache
def _raw_frames() -> list[pb.Frame]:
    return [wire.raw_frame(name, np.zeros((224, 224, 3), np.uint8)) for name in CAMERAS]


@cache
def _jpegs_of_4k() -> list[pb.Frame]:
    return [wire.jpeg_frame(name, 2160, 3840) for name in CAMERAS]


# What each kind joins with, the frames that it sends, and its deadline_ms.
KINDS: dict[str, tuple[pb.InferRequest | None, Callable[[], list[pb.Frame]], float | None]] = {
    "no deadline": (None, _raw_frames, None),  # as PolicyClient
    "a deadline of 0": (None, _raw_frames, 0),
    "4K JPEGs": (None, _jpegs_of_4k, None),
    "far past its rate": (wire.join(2, 500, "an id that all share"), _raw_frames, 0),
    "a join with no deadline": (wire.join(2, 0), _raw_frames, None),
}


def keep_asking(address: str, kind: str) -> Iterator[pb.InferResponse]:
    """Each request's id is also the second value of its state."""
    join, frames, deadline_ms = KINDS[kind]
    with wire.open_stream(address) as stream:
        if join:
            stream.ask(join)
        for number in itertools.count(1):
            request = pb.InferRequest(
                request_id=number, frames=frames(), state=[0, number, *[0] * 12], prompt="go",
                deadline_ms=deadline_ms,
            )  # fmt: skip
            yield stream.ask(request)
