"""What openpi's named configs imply, and its checkpoints do not record."""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from pi0_model.checkpoint.openpi import questions
from pi0_model.checkpoint.openpi.questions import JULY_2025, SEPTEMBER_2025, UNDATED
from pi0_model.errors import SetupError
from pi0_model.network.sizes import PolicyKind
from pi0_model.recipe import Statistics
from pi0_model.recipe.draft import Draft
from pi0_model.typed_json import convert, read_object

# A released checkpoint's URL, or its copy in openpi's own cache.
_RELEASED = re.compile(r"(^gs://|/)openpi-assets/checkpoints/(\w+/)??(?P<name>\w+)(/params)?/*$")
# How far the mean and deviation of a joint's targets may be from those of its positions, as a share
# of that deviation.
_TRACKING_ERROR = 0.15


@dataclass(frozen=True)
class Robot:
    joints: tuple[bool, ...]  # the action dimensions that a config may make relative
    recipe: dict[str, Any]
    released: dict[str, Any]  # known only of Physical Intelligence's own checkpoints


@dataclass(frozen=True)
class Config:
    policy: PolicyKind
    robot: str
    asset: str
    relative_joints: bool
    recipe: dict[str, Any]
    before_september_2025: dict[str, Any] | None = None  # as its released checkpoint is
    lora: bool = False
    action_width: int = 32
    action_tokenizer: str | None = None


@dataclass(frozen=True)
class Presets:
    all: dict[str, Any]
    policies: dict[str, dict[str, Any]]
    robots: dict[str, Robot]
    configs: dict[str, Config]


class Weights(NamedTuple):
    policy: PolicyKind
    lora: bool
    action_width: int


_FILE = Path(__file__).with_suffix(".json")
PRESETS: Presets = convert(read_object(_FILE), Presets, _FILE.name)


def apply_presets(
    source: str, weights: Weights, assets: Collection[str], draft: Draft, saved_at: float
) -> Config | None:
    """Return the config, or None for a robot that a recipe describes."""
    draft.set("preset", "openpi", **PRESETS.all, **PRESETS.policies[weights.policy])
    released = _released_config(source)
    name = draft.get("openpi_config") or released
    if name is None and draft.overridden("cameras"):
        reason = "an openpi checkpoint does not record its config"
        questions.ask(draft, reason, questions.for_own_config(draft))
        return None
    if name not in PRESETS.configs:
        raise _ask_for_config(name, weights, assets, questions.for_own_config(draft))
    config = PRESETS.configs[name]
    if config.policy != weights.policy:
        raise SetupError(
            f"the config {name} is for {config.policy}; the weights are {weights.policy}"
        )
    if config.lora and not weights.lora:
        raise SetupError(
            f"the config {name} trains LoRA adapters, but the weights hold none. openpi's PyTorch "
            "converter drops them: serve the checkpoint with the params/ folder instead"
        )
    if released and _meaning_of_actions(config) != _meaning_of_actions(PRESETS.configs[released]):
        raise SetupError(
            f"this is the released {released}, whose actions mean something else than those of "
            f"the config {name}; name no config"
        )
    robot = PRESETS.robots[config.robot]
    relative = robot.joints if config.relative_joints else ()
    draft.set("preset", name, **robot.recipe, **config.recipe, relative_actions=relative)
    if name == released:
        draft.set("preset", f"the released {name}", **robot.released)
    if config.before_september_2025 and (name == released or saved_at < SEPTEMBER_2025):
        draft.set("preset", f"{name} before September 2025", **config.before_september_2025)
    elif config.before_september_2025 and saved_at == UNDATED:
        reason = f"{name} had z-scores until September 2025, and this checkpoint has no date"
        questions.ask(draft, reason, questions.normalization(draft))
    if config.robot == "aloha" and name != released and saved_at < JULY_2025:
        reason = "openpi changed ALOHA's gripper conversion after this checkpoint was saved"
        questions.ask(draft, reason, ["robot_conversion"])
    return config


def check_relative_actions(source: str, config: Config, draft: Draft) -> None:
    """A run that began as a copy of a preset may have changed its DeltaActions."""
    # An absolute action is a joint's position only on ALOHA. Elsewhere it may be a velocity.
    if _released_config(source) or not (config.relative_joints or config.robot == "aloha"):
        return
    joints = PRESETS.robots[config.robot].joints
    state, actions = draft.get("state_statistics"), draft.get("action_statistics")
    look_absolute = _actions_look_like_states(state, actions, joints)
    if look_absolute is None or look_absolute != config.relative_joints:
        return
    said, seen = ("relative", "absolute") if look_absolute else ("absolute", "relative")
    reason = f"this config's actions are {said}, but the statistics look like those of {seen} ones"
    mask = json.dumps([] if look_absolute else joints, separators=(",", ":"))
    likely = f"{mask} (if they were {seen} in training; else the config's DeltaActions mask, or [])"
    questions.ask(draft, reason, ["relative_actions"], likely)


def _actions_look_like_states(
    state: Statistics | None, actions: Statistics | None, joints: tuple[bool, ...]
) -> bool | None:
    """As targets for the joints' positions do. None if the statistics cannot tell."""
    if not (state and state.mean and state.std and actions and actions.mean and actions.std):
        return None
    columns = zip(joints, state.mean, state.std, actions.mean, actions.std, strict=False)
    gaps = [
        max(abs(action_mean - mean), abs(action_std - std)) / std
        for is_joint, mean, std, action_mean, action_std in columns
        if is_joint and std
    ]
    return median(gaps) < _TRACKING_ERROR if gaps else None


def _released_config(source: str) -> str | None:
    match = _RELEASED.search(source)
    return match["name"] if match and match["name"] in PRESETS.configs else None


def _meaning_of_actions(config: Config) -> tuple[str, bool]:
    return config.robot, config.relative_joints


def _ask_for_config(
    name: str | None, weights: Weights, assets: Collection[str], own_fields: list[str]
) -> SetupError:
    fitting = {
        fit: config
        for fit, config in PRESETS.configs.items()
        if (config.policy, config.lora) == (weights.policy, weights.lora)
        and weights.action_width in (0, config.action_width)
    }
    names = [fit for fit, config in fitting.items() if config.asset in assets] or list(fitting)
    problem = f"there is no preset for the config {name!r}" if name else "no config is named"
    return SetupError(
        f"{problem}, and an openpi checkpoint does not record its robot or horizon. Pass the one "
        f"that it was trained with as --config; those that fit these weights are "
        f"{', '.join(names) or 'none'}. For a config of your own, pass --recipe with "
        f"{', '.join(own_fields)}, and no --config"
    )
