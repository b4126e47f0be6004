"""What a recording holds, as values. Times are nanoseconds on the wall clock."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from numpy.typing import NDArray

from pi0_proto import policy_pb2 as pb

FORMAT_VERSION = "1"
METADATA_NAME = "pi0-serve"


class Source(NamedTuple):
    robot: str
    hz: float  # the rate of a chunk's rows; 0 if it is not known


class Request(NamedTuple):
    source: Source
    at: int
    number: int  # its images and its response have the same
    message: pb.InferRequest
    size: int  # in bytes
    arrays: Mapping[str, NDArray[Any]] = {}  # frames that have only their names in the message


class Response(NamedTuple):
    source: Source
    at: int
    number: int
    message: pb.InferResponse


class Tick(NamedTuple):
    source: Source
    at: int
    state: NDArray[Any]
    action: NDArray[Any]  # empty for None
    problem: str


class Event(NamedTuple):
    source: Source
    at: int
    kind: str
    text: str


Entry = Request | Response | Tick | Event
