"""Matching the camera names that a robot sends to the model's slots."""

import re
import reprlib
from collections import defaultdict
from collections.abc import Iterable

from pi0_model.errors import CameraError
from pi0_model.recipe import Camera

_short = reprlib.Repr()
_short.maxstring, _short.maxlist = 80, 12


class CameraSlots:
    def __init__(self, cameras: Iterable[Camera]) -> None:
        self._cameras = tuple(cameras)
        full = {name: c for c in self._cameras for name in (c.key, *c.aliases)}
        # A key outranks an alias. A last part that two cameras share names neither.
        self._by_name = _by_last_part(full) | _by_last_part({c.key: c for c in self._cameras})
        self._by_name |= full

    def names(self, camera: Camera) -> list[str]:
        return [name for name, named in self._by_name.items() if named is camera]

    def match(self, sent: Iterable[str]) -> dict[str, str]:
        """Map the key of each camera in use to the name that it was sent by, in model order."""
        sent = list(sent)
        used = [camera for camera in self._cameras if camera.use != "ignored"]
        found: dict[str, str] = {}

        def refuse(problem: str) -> CameraError:
            expected = [camera.key for camera in used if camera.use != "empty"]
            return CameraError(
                f"{problem}: got {_short.repr(sent)}, but this checkpoint's cameras are "
                f"{expected} (a key's last part is enough)"
            )

        for name in sent:
            camera = self._by_name.get(name)
            if camera is None:
                raise refuse(f"unknown camera {_short.repr(name)}")
            if camera.key in found:
                raise refuse(f"camera {camera.key!r} was sent twice")
            found[camera.key] = name
        for camera in used:
            if camera.use == "required" and camera.key not in found:
                raise refuse(f"the required camera {camera.key!r} is missing")
        if not any(camera.key in found for camera in used):
            raise refuse("no camera image")
        return {camera.key: found[camera.key] for camera in used if camera.key in found}


def _by_last_part(cameras: dict[str, Camera]) -> dict[str, Camera]:
    sharing = defaultdict(set)
    for name, camera in cameras.items():
        sharing[re.split(r"[./]", name)[-1]].add(camera)
    return {part: found.pop() for part, found in sharing.items() if len(found) == 1}
