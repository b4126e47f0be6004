"""What openpi's named configs imply, and its checkpoints do not record."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from pi0_model.checkpoint.openpi import questions
from pi0_model.checkpoint.openpi.questions import JULY_2025, SEPTEMBER_2025, UNDATED
from pi0_model.errors import SetupError
from pi0_model.network.sizes import PolicyKind
from pi0_model.recipe.draft import Draft
from pi0_model.typed_json import convert, read_object

# A released checkpoint's URL, or its copy in openpi's own cache.
_RELEASED = re.compile(r"(^gs://|/)openpi-assets/checkpoints/(\w+/)??(?P<name>\w+)(/params)?/*$")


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
    match = _RELEASED.search(source)
    released = match["name"] if match and match["name"] in PRESETS.configs else None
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
