"""From the names that LeRobot gives cameras and joints to a checkpoint's."""

from collections.abc import Collection, Iterable, Mapping, Sequence

from pi0_client import Description, InvalidObservation
from pi0_client.control.sensors import CameraSet
from pi0_client.wire.names import in_order

_CAMERA_PREFIX = "observation.image"


def match_cameras(
    keys: Iterable[str],
    description: Description,
    absent: Collection[str],
    rename_map: Mapping[str, str],
) -> dict[str, str]:
    """From the keys of a LeRobot frame to the checkpoint's, for the cameras that the model sees.

    As in LeRobot, a camera that the policy does not use is left out.
    """
    offered = {rename_map.get(key, key): key for key in keys if key.startswith(_CAMERA_PREFIX)}
    matched = {}
    for camera in description.cameras:
        exact = [key for key in offered if key in camera.names]
        short = [key for key in offered if key.removeprefix(f"{_CAMERA_PREFIX}s.") in camera.names]
        if camera.use in ("required", "optional") and (exact or short):
            matched[offered[(exact or short)[0]]] = camera.key
    expected = CameraSet(absent).expected(description)
    if missing := [key for key in expected if key not in matched.values()]:
        raise InvalidObservation(
            f"the checkpoint's cameras {missing} are not among {[*offered]}. Give a rename map, "
            "or list those that this robot never has as absent cameras"
        )
    return matched


def match_joints(offered: Sequence[str], wanted: Sequence[str], size: int, what: str) -> list[int]:
    """Where each of the checkpoint's joints is in `offered`. With no names, the order is kept."""
    if not wanted or not offered:
        return list(range(size))
    # LeRobot's robots add ".pos" to a joint's name, which other training stacks do not.
    names = [name if name in wanted else name.removesuffix(".pos") for name in offered]
    if len(set(names)) < len(names):
        raise InvalidObservation(f"{what} names a joint twice: {list(offered)}")
    return in_order({name: index for index, name in enumerate(names)}, wanted, what)
