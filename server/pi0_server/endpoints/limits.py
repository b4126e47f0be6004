"""Limits that hold before a request costs anything."""

from grpc import StatusCode

from pi0_model.errors import ObservationError

_MAX_FIELDS = 4096  # far more than the frames and unpacked state of any request
_FIXED_BYTES = {1: 8, 5: 4}  # by wire type


class EndStream(Exception):
    """End the stream with a status that sends its client to another replica."""

    def __init__(self, code: StatusCode, details: str) -> None:
        self.code, self.details = code, details


class TooManyRequests(ObservationError):
    cause = "rate"


class RateLimit:
    """A token bucket that holds one second's worth. The time is passed in."""

    def __init__(self, per_second: float) -> None:
        self._rate = self._left = per_second
        self._at = 0.0

    def take(self, now: float) -> None:
        self._left, self._at = min(self._left + (now - self._at) * self._rate, self._rate), now
        if self._left < 1:
            raise TooManyRequests(f"this stream sends over {self._rate:g} requests a second")
        self._left -= 1


def check_field_count(message: bytes | bytearray) -> None:
    """Parsing gives an empty frame 30 times its two bytes, and holds the event loop meanwhile."""
    at = 0
    for _ in range(_MAX_FIELDS):
        if at >= len(message):
            return
        tag, at = _varint(message, at)
        if (wire_type := tag & 7) in (0, 2):
            value, at = _varint(message, at)
            at += value if wire_type == 2 else 0
        else:
            at += _FIXED_BYTES.get(wire_type, 0)
    raise ObservationError(f"the message has over {_MAX_FIELDS} fields")


def _varint(message: bytes | bytearray, at: int) -> tuple[int, int]:
    value = 0
    for count, byte in enumerate(message[at : at + 10]):
        value |= (byte & 127) << 7 * count
        if byte < 128:
            return value, at + count + 1
    return 0, len(message)  # the parser refuses it here too
