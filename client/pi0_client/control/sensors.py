"""Noticing failed sensors: a camera that is missing or frozen, or a reading that is old."""

import math
from collections.abc import Collection, Mapping
from numbers import Real
from typing import Any, NamedTuple

from pi0_client.control.continuity import Continuity, Floats
from pi0_client.errors import InvalidObservation
from pi0_client.wire.replies import Description
from pi0_client.wire.requests import check_names

_FROZEN_SECONDS = 0.4  # of motion; a slow camera repeats its frame for less
_CLOCK_SKEW = 0.1


class CameraSet:
    """A robot that moves must not lose a view in silence, on this connection or the next."""

    def __init__(self, absent: Collection[str] = ()) -> None:
        self._absent = set(absent)
        self._seen: set[str] = set()
        self._accepted: set[str] = set()  # names that a checkpoint has known, so no slips

    def expected(self, description: Description) -> list[str]:
        return [
            camera.key
            for camera in description.cameras
            if camera.use == "required"
            or (camera.use == "optional" and camera.key in self._seen)
            or (camera.use == "optional" and self._absent.isdisjoint(camera.names))
        ]

    def select(self, description: Description, images: Mapping[str, Any]) -> dict[str, Any]:
        """The images to send: all, but for cameras that an update of the policy has dropped."""
        check_names(images)
        keys = {name: camera.key for camera in description.cameras for name in camera.names}
        usable = {n for c in description.cameras if c.use != "empty" for n in c.names}
        expected = self.expected(description)
        if unknown := sorted({*images, *self._absent} - keys.keys() - self._accepted):
            raise InvalidObservation(f"unknown cameras {unknown}; this checkpoint has {expected}")
        images = {n: image for n, image in images.items() if n in usable or n not in self._accepted}
        sent = {keys[name] for name in images}
        if missing := [key for key in expected if key not in sent]:
            raise InvalidObservation(
                f"the cameras {missing} are missing from {list(images)}. If this robot never has "
                "one of them, name it in Controller(absent_cameras=[...])"
            )
        self._seen |= sent
        self._accepted |= usable & {*images, *self._absent}
        return images


class _FirstSeen(NamedTuple):
    """When a camera's present frame first came."""

    executed: int
    state: Floats


class FrozenCameras:
    """A camera has frozen if its frames were changing, and now stay the same as the arm moves."""

    def __init__(self, hz: float) -> None:
        self._frozen_steps = _FROZEN_SECONDS * hz
        self._first_seen: dict[str, _FirstSeen] = {}
        self._in_this_episode: set[str] = set()
        self._live: set[str] = set()

    def new_episode(self) -> None:
        """A still picture that is swapped between episodes is no live camera."""
        self._in_this_episode.clear()

    def check(
        self, cameras: Collection[str], has_changed: Mapping[str, bool], executed: int,
        state: Floats, continuity: Continuity,
    ) -> None:  # fmt: skip
        frozen = []
        for name in cameras:
            since = self._first_seen.get(name)
            if since is None or has_changed.get(name, True):
                self._first_seen[name] = _FirstSeen(executed, state)
                if name in self._in_this_episode and name in has_changed:
                    self._live.add(name)
            elif (
                name in self._live
                and executed - since.executed >= self._frozen_steps
                and continuity.has_moved(since.state, state)
            ):
                frozen.append(name)
        self._in_this_episode.update(cameras)
        if frozen:
            raise InvalidObservation(
                f"the cameras {frozen} have frozen: their frames stay byte for byte the same while "
                "the robot moves. If a simulated camera can rightly do that, pass "
                "allow_frozen_cameras=True"
            )


def on_monotonic_clock(
    stamps: Mapping[str, float], now: float, wall_time: float
) -> dict[str, float]:
    """A stamp may come from time.monotonic() or time.time(), which are decades apart."""
    if not isinstance(stamps, Mapping) or not all(
        isinstance(stamp, Real) and math.isfinite(stamp) for stamp in stamps.values()
    ):
        raise InvalidObservation("stamps must be a dict from sensors' names to times in seconds")
    return {
        name: float(stamp) + (now - wall_time) * (abs(stamp - wall_time) < abs(stamp - now))
        for name, stamp in stamps.items()
    }


def check_stamps(
    stamps: Mapping[str, float], cameras: Collection[str], now: float, reset_at: float, limit: float
) -> list[str]:
    """Return the sensors that have no reading since the reset yet, but may well have one soon."""
    for name, stamp in stamps.items():
        if name != "state" and name not in cameras:
            raise InvalidObservation(
                f"stamps has {name!r}, but the sensors are {[*cameras, 'state']}"
            )
        if stamp > now + _CLOCK_SKEW:
            raise InvalidObservation(
                f"the stamp of {name!r} is {stamp - now:.3g} s in the future; give seconds from "
                "this machine's time.monotonic() or time.time()"
            )
        if now - stamp > limit:
            raise InvalidObservation(
                f"{name!r} is too old: it was read {now - stamp:.3g} s ago"
                f"{', before reset()' if stamp < reset_at else ''}, and max_sensor_age is {limit:g}"
            )
    return [name for name, stamp in stamps.items() if stamp < reset_at]
