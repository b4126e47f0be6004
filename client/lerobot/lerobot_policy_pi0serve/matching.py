"""From the names that LeRobot gives cameras and joints to a checkpoint's."""

import json
import logging
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from lerobot.utils.constants import OBS_STATE

from pi0_client import Description, InvalidObservation
from pi0_client.control.sensors import CameraSet
from pi0_client.wire.names import in_order

log = logging.getLogger(__name__)

_CAMERA_PREFIX = "observation.image"


class Matching(NamedTuple):
    """Of a robot to one checkpoint."""

    fingerprint: str
    cameras: dict[str, str]
    state_order: list[int]  # from the robot's order to the checkpoint's
    action_order: list[int]  # and back


def match_robot(
    description: Description, features: Mapping[str, Any], action_keys: Sequence[str],
    absent: Collection[str], rename_map: Mapping[str, str], must_be_degrees: bool,
) -> Matching:  # fmt: skip
    state_keys = features[OBS_STATE]["names"]
    state_order = match_joints(
        state_keys, description.state_keys, len(state_keys), "the robot's state"
    )
    order = match_joints(
        action_keys, description.action_names, len(action_keys), "the robot's action"
    )
    for recipe_key, names, keys, other_order in (
        ("action_names", description.action_names, action_keys, state_order),
        ("state_names", description.state_keys, state_keys, order),
    ):
        if names:
            continue
        if other_order != sorted(other_order):
            raise InvalidObservation(
                "the robot lists its joints in another order than the checkpoint, which has no "
                f"{recipe_key} to match {keys} with. Set {recipe_key} in the server's recipe"
            )
        log.warning("the checkpoint has no %s, so this order is used: %s", recipe_key, keys)
    if len(order) != description.action_dim:
        raise InvalidObservation(
            f"the checkpoint commands {description.action_dim} joints, but the robot has "
            f"{action_keys}"
        )
    if must_be_degrees and _is_normalised(description, [action_keys[index] for index in order]):
        raise InvalidObservation(
            "the robot uses degrees, but the checkpoint's actions end at exactly -100 or 100, as "
            "those recorded with use_degrees=false do. Give the robot that setting, as in "
            "--robot.use_degrees=false, or pass --policy.allow_other_units=true"
        )
    cameras = match_cameras(features, description, absent, rename_map)
    return Matching(description.fingerprint, cameras, state_order, np.argsort(order).tolist())


def uses_degrees(robot: Any) -> bool:
    """A robot with two arms has the setting in the config of each."""
    config = getattr(robot, "config", None)
    configs = config, *getattr(config, "__dict__", {}).values()
    return any(getattr(each, "use_degrees", None) is True for each in configs)


def _is_normalised(description: Description, action_keys: Sequence[str]) -> bool:
    """LeRobot's other unit runs from -100 to 100 over a joint's travel. An arm's degrees cover
    much the same numbers, so no one state shows the unit. But degrees are not cut off at 100."""
    if description.action_ranges is None:
        return False
    is_arm = [key.endswith(".pos") and "gripper" not in key for key in action_keys]
    ends = np.abs(np.array(description.action_ranges)[:, is_arm])
    return bool((ends <= 100).all() and (ends == 100).sum() >= 2)  # one may be chance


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
        spare = [key for key in offered.values() if key not in matched] or ["ITS_KEY"]
        example = json.dumps({spare[0]: missing[0]})
        raise InvalidObservation(
            f"the checkpoint's cameras {missing} are not among {[*offered]}. Rename the robot's, "
            f"as with --rename_map='{example}', or list those that it never has in "
            "--policy.absent_cameras. For pi0-check, those are --rename-map and --absent-cameras"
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
