"""Which LeRobot trained a checkpoint. No file says, and 0.4 fed the model differently."""

import re
from typing import Any

from pi0_model.checkpoint.lerobot.config import CONFIG
from pi0_model.errors import SetupError
from pi0_model.recipe.draft import Draft

_SINCE_051 = (
    *("use_relative_actions", "relative_exclude_joints", "action_feature_names"),
    *("rtc_training_max_delay", "use_visual_memory", "use_proprioceptive_memory"),
)
# Every version writes these. Where one is missing, what else is missing says nothing.
_ALWAYS_WRITTEN = (
    *("n_obs_steps", "device", "use_amp", "push_to_hub", "repo_id", "tags", "license"),
    *("paligemma_variant", "dtype", "chunk_size", "max_state_dim", "tokenizer_max_length"),
    *("gradient_checkpointing", "compile_model", "optimizer_lr", "scheduler_decay_lr"),
)


def apply_training_version(config: dict[str, Any], has_new_steps: bool, draft: Draft) -> None:
    """LeRobot 0.4 drew the image border at -3 and padded the state before binning it.

    `has_new_steps` is whether 0.5.1 or later wrote the processor files. Their lack says little,
    since a fine-tune inherits its base's steps.
    """
    affected = ["image_border", *(["prompt_state_width"] if config["type"] != "pi0" else [])]
    is_whole = all(key in config for key in _ALWAYS_WRITTEN)
    if (version := draft.get("lerobot_version")) is not None:
        match = re.fullmatch(r"v?(\d+)\.(\d+)(\.\w+)*", version.strip())
        if not match or (number := (int(match[1]), int(match[2]))) < (0, 4):
            raise SetupError(f'lerobot_version must look like "0.4.4" or "0.5.0", not {version!r}')
        is_04, origin = number == (0, 4), "lerobot_version"
    elif any(key in config for key in _SINCE_051):
        is_04, origin = False, "settings that LeRobot 0.5.1 or later wrote"
    elif has_new_steps and not is_whole:
        is_04, origin = False, "processor files that LeRobot 0.5.1 or later wrote"
    elif is_whole and not has_new_steps and "rtc_config" not in config:
        is_04, origin = True, f"{CONFIG}, which an early LeRobot 0.4 wrote"
    elif all(map(draft.overridden, affected)):
        return
    else:
        raise SetupError(
            "the files fit both LeRobot 0.4 and 0.5.0 or later, which feed the model differently "
            f"({', '.join(affected)}). Name the version that trained it: put "
            '{"lerobot_version": "0.4"} or {"lerobot_version": "0.5.0"} in a recipe.json beside '
            "the weights, or in a file given by --recipe"
        )
    padded = is_04 and config["type"] != "pi0"
    draft.set(
        "read",
        origin,
        image_border=-3.0 if is_04 else -1.0,
        prompt_state_width=config.get("max_state_dim", 32) if padded else 0,
    )
