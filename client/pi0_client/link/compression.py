"""Whether the link needs its frames compressed. Pure logic: measurements are passed in."""

from collections import deque

_QUALITIES = (None, 90, 75, 50)  # None is raw pixels
_SMALL_BYTES = 64_000  # if a message this small is slow, its size is not the cause
# Shares of the time between two requests. A robot whose uploads take the first is using as much of
# the link as ten such robots could share. One upload that takes the second is evidence enough.
_SLOW, _VERY_SLOW = 0.1, 0.3
_FIRST_TRIAL, _LONGEST_TRIAL = 20, 640  # quick requests in a row before a step back toward raw


class Compression:
    def __init__(self) -> None:
        self._level = 0
        self._bytes = [0] * len(_QUALITIES)  # of the latest request at each level
        self._was_slow = False
        self._seconds_per_byte: deque[float] = deque(maxlen=_FIRST_TRIAL)
        self._quick_requests, self._trial = 0, _FIRST_TRIAL

    @property
    def jpeg_quality(self) -> int | None:
        return _QUALITIES[self._level]

    def record(
        self, jpeg_quality: int | None, size: int, seconds: float, ping: float, period: float
    ) -> None:
        """A request of `size` bytes took `seconds` on the link, where a small one takes `ping`."""
        if jpeg_quality != self.jpeg_quality:
            return  # it was sent before the last change
        self._bytes[self._level] = size
        # With the ping left in: one that was measured on a full link would hide the upload.
        self._seconds_per_byte.append(seconds / size)
        upload = seconds - ping
        is_slow = upload > _SLOW * period and size > _SMALL_BYTES
        if is_slow and (self._was_slow or upload > _VERY_SLOW * period):
            return self._change_to(min(self._level + 1, len(_QUALITIES) - 1))
        self._was_slow = is_slow
        if not self._level:
            return
        typical = sorted(self._seconds_per_byte)[len(self._seconds_per_byte) // 2]
        would_be_quick = typical * self._bytes[self._level - 1] < _SLOW * period
        self._quick_requests = self._quick_requests + 1 if would_be_quick else 0
        if self._quick_requests >= self._trial:
            # A link may be quick only because the whole fleet compresses, so try ever less often.
            self._trial = min(2 * self._trial, _LONGEST_TRIAL)
            self._change_to(self._level - 1)

    def _change_to(self, level: int) -> None:
        self._level, self._was_slow, self._quick_requests = level, False, 0
        self._seconds_per_byte.clear()
