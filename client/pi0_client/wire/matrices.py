"""A Matrix to and from an array, with no Python float for each value.

Packed floats are written just as bytes are, and RawImage's fields have Matrix's numbers. So
protobuf itself can move the values in one copy.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from pi0_proto import policy_pb2 as pb


def write_matrix(message: pb.Matrix, values: NDArray[Any]) -> None:
    message.rows, message.columns = values.shape
    with np.errstate(over="ignore"):  # the server refuses the infinity
        packed = np.asarray(values, "<f4").tobytes()
    message.MergeFromString(pb.RawImage(rgb=packed).SerializeToString())


def read_values(message: pb.Matrix) -> NDArray[np.float32]:
    """Row after row, however many there are."""
    packed = pb.RawImage.FromString(message.SerializeToString()).rgb
    return np.frombuffer(packed, "<f4").astype(np.float32)
