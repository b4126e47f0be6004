"""Joints by name, which the wire has by position, and the names of robots and policies."""

import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pi0_client.errors import InvalidObservation

Joints: TypeAlias = ArrayLike | Mapping[str, float]  # in the checkpoint's order, or by name

LONGEST_ROBOT_NAME, LONGEST_HOLD_REASON = 64, 200


def read_robot_name(name: str) -> str:
    return _read_name(name, "a robot's")


def read_policy_name(name: str | None) -> str:
    """Empty for None, as on the wire."""
    return "" if name is None else _read_name(name, "a policy's")


def in_one_form(name: str) -> str:
    """So that a name is found however its accents were typed."""
    return unicodedata.normalize("NFC", name).strip()


def _read_name(name: str, whose: str) -> str:
    text = in_one_form(name) if isinstance(name, str) else ""
    if not 0 < len(text) <= LONGEST_ROBOT_NAME or any("\ud800" <= c <= "\udfff" for c in text):
        raise ValueError(f"{whose} name must be text of 1 to {LONGEST_ROBOT_NAME} characters")
    return text


def in_order(values: Mapping[str, Any], names: Sequence[str], what: str) -> list[Any]:
    if not names or len(set(names)) < len(names):
        raise InvalidObservation(
            f"{what} is a dict, but the checkpoint does not give each joint a name of its own. "
            "Set state_names and action_names in the server's recipe, or pass a vector"
        )
    missing = [name for name in names if name not in values]
    unknown = [name for name in values if name not in names]
    if missing or unknown:
        faults = [f"lacks {missing}"] * bool(missing) + [f"has unknown {unknown}"] * bool(unknown)
        raise InvalidObservation(
            f"{what} {' and '.join(faults)}; the checkpoint's joints are {list(names)}"
        )
    return [values[name] for name in names]


def by_name(action: NDArray[np.float32], names: Sequence[str]) -> dict[str, float]:
    check_action_names(names)
    return dict(zip(names, action.tolist(), strict=True))


def check_action_names(names: Sequence[str]) -> None:
    if not names or len(set(names)) < len(names):
        raise InvalidObservation(
            "the checkpoint does not give each value of an action a name of its own. Set "
            "action_names in the server's recipe, or use vectors"
        )
