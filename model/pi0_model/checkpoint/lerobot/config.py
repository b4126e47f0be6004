"""LeRobot's config.json: what it sets, which version wrote it, and what we refuse."""

import json
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from pi0_model.checkpoint.norm_stats import LEROBOT_KEYS
from pi0_model.errors import SetupError
from pi0_model.recipe.draft import Draft
from pi0_model.typed_json import convert, read_object

CONFIG, TRAIN_CONFIG = "config.json", "train_config.json"
STATE, ACTION = LEROBOT_KEYS["state"], LEROBOT_KEYS["action"]

_RECIPE_FIELDS = {
    "chunk_size": "action_horizon",
    "n_action_steps": "n_action_steps",
    "num_inference_steps": "num_steps",
    "min_period": "min_period",
    "max_period": "max_period",
    "max_decoding_steps": "max_decoding_steps",
    "fast_skip_tokens": "fast_skip_tokens",
    "validate_action_token_prefix": "require_action_prefix",
}
_RTC_FIELDS = {
    "prefix_attention_schedule": "rtc_schedule",
    "max_guidance_weight": "rtc_max_guidance_weight",
    "execution_horizon": "rtc_execution_horizon",
}
_FROM_2025 = ("resize_imgs_with_padding", "proj_width", "adapt_to_pi_aloha")
# Read elsewhere in this reader, decided by the processor files or tensor shapes, or only for
# training and LeRobot's own runtime.
_ACCOUNTED_FOR = re.compile(
    r"type|dtype|(input|output)_features|image_resolution|empty_cameras|action_feature_names"
    r"|use_relative_actions|relative_exclude_joints|normalization_mapping|n_obs_steps"
    r"|max_(state|action)_dim|(paligemma|action_expert)_variant"
    r"|tokenizer_max_length|(text|action)_tokenizer_name|max_action_tokens|use_kv_cache"
    r"|device|use_amp|use_peft|push_to_hub|repo_id|private|tags|license|trust_remote_code"
    r"|gradient_checkpointing|freeze_vision_encoder|train_expert_only"
    r"|rtc_config|rtc_training_max_delay|memory_(frames|stride|temporal_attention_every)"
    r"|(pretrained|compile|optimizer|scheduler|time_sampling)_.*"
)
_MEMORY = ("use_visual_memory", "use_proprioceptive_memory")
# A fork's setting with such a name may change the model's inputs or actions even when it is off.
_ABOUT_INPUTS = re.compile(r"state|prompt|image|camera|normaliz|relative|delta")


def read_config(folder: Path, draft: Draft) -> dict[str, Any]:
    saved = read_object(folder / CONFIG)
    _refuse_other_policies(saved)
    config = _as_trained(folder, saved["type"]) | saved
    if memory := [key for key in _MEMORY if config.get(key)]:
        raise SetupError(
            f"this policy was trained with {memory[0]!r}, so it needs past observations, and "
            "pi0-serve does not implement that"
        )
    _refuse_unknown_settings(saved, draft.get("ignored_settings") or ())
    draft.set("read", CONFIG, policy=config["type"])
    draft.set("read", CONFIG, **{f: config[k] for k, f in _RECIPE_FIELDS.items() if k in config})
    draft.set(
        "read",
        CONFIG,
        state_dim=_vector_size(config, "input_features", STATE),
        action_dim=_vector_size(config, "output_features", ACTION),
    )
    if "image_resolution" in config:
        sides = convert(config["image_resolution"], tuple[int, ...], f"{CONFIG}: image_resolution")
        if len(sides) != 2 or sides[0] != sides[1]:
            raise SetupError(f"{CONFIG}: image_resolution must be a square, not {list(sides)}")
        draft.set("read", CONFIG, image_size=sides[0])
    if config.get("dtype"):
        # Casting a PyTorch model to bfloat16 rounds its RoPE table too, so it trained with that.
        rope = "bfloat16" if config["dtype"] == "bfloat16" else "exact"
        draft.set("read", f"dtype in {CONFIG}", rope_frequencies=rope)
    names = convert(
        config.get("action_feature_names"),
        tuple[str, ...] | None,
        f"{CONFIG}: action_feature_names",
    )
    if names and len(names) == draft.get("action_dim"):
        draft.set("read", CONFIG, action_names=names)
    _read_rtc(config, draft)
    if features(config, "input_features")[STATE].get("names"):
        draft.set("read", CONFIG, state_names=config["input_features"][STATE]["names"])
    return config


def _as_trained(folder: Path, kind: str) -> dict[str, Any]:
    """The trainer's own copy of the config, which has what was cut from config.json."""
    file = folder / TRAIN_CONFIG
    policy = read_object(file).get("policy") if file.exists() else None
    return policy if isinstance(policy, dict) and policy.get("type") == kind else {}


def features(config: dict[str, Any], group: str) -> dict[str, dict[str, Any]]:
    found: dict[str, dict[str, Any]] = convert(
        config.get(group), dict[str, dict[str, Any]], f"{CONFIG}: {group}"
    )
    return found


def _read_rtc(config: dict[str, Any], draft: Draft) -> None:
    if config["type"] == "pi0_fast":
        return draft.set("preset", "pi0_fast", rtc_mode="off")
    if config.get("rtc_training_max_delay"):
        draft.set("read", CONFIG, rtc_training_max_delay=config["rtc_training_max_delay"])
    if draft.get("rtc_training_max_delay"):
        draft.set("preset", "rtc_training_max_delay", rtc_mode="trained")
    saved = convert(config.get("rtc_config") or {}, dict[str, Any], f"{CONFIG}: rtc_config")
    if saved.get("mode") is not None:
        draft.set("read", CONFIG, rtc_mode=saved["mode"])
    if not saved.get("enabled"):
        return
    for key, field in _RTC_FIELDS.items():
        if (value := saved.get(key)) is not None:
            draft.set("read", CONFIG, **{field: value.lower() if isinstance(value, str) else value})


def _refuse_other_policies(config: dict[str, Any]) -> None:
    kind = config.get("type")
    if kind in ("pi0", "pi0fast") and any(key in config for key in _FROM_2025):
        raise SetupError(
            f"this {kind} checkpoint is from LeRobot 0.3.3 or older (2025): a different port of "
            "the model, with its statistics inside the weights. Migrate it with LeRobot's "
            "lerobot/processor/migrate_policy_normalization.py and check it in LeRobot 0.4 or "
            "later, or fine-tune again with a current LeRobot"
        )
    if kind not in ("pi0", "pi05", "pi0_fast"):
        raise SetupError(f"{CONFIG} has type {kind!r}; we serve 'pi0', 'pi05' and 'pi0_fast'")
    if config.get("temperature"):
        raise SetupError(f"{CONFIG} sets a temperature, but pi0-serve decodes greedily; make it 0")


def _refuse_unknown_settings(config: dict[str, Any], ignored: Collection[str]) -> None:
    """A fork's setting that is null, false, zero or empty is taken as a feature that is off."""
    known = {*_RECIPE_FIELDS, *_MEMORY, *ignored}
    unknown = [
        key
        for key, value in config.items()
        if not (key in known or _ACCOUNTED_FOR.fullmatch(key))
        and (value or (value is not None and _ABOUT_INPUTS.search(key)))
    ]
    if unknown:
        raise SetupError(
            f"{CONFIG} sets {', '.join(map(repr, unknown))}, which pi0-serve does not know. If "
            "inference reads such a setting, this policy cannot be served. If the trainer's source "
            "shows that only training does, add to a recipe.json beside the weights, or to "
            f'--recipe: "ignored_settings": {json.dumps([*ignored, *unknown])}'
        )


def _vector_size(config: dict[str, Any], group: str, key: str) -> int:
    shape = features(config, group).get(key, {}).get("shape")
    if not (isinstance(shape, list) and len(shape) == 1):
        raise SetupError(f"{CONFIG}: {group} must give {key!r} a shape with one axis")
    size: int = convert(shape[0], int, f"{CONFIG}: the shape of {key}")
    return size
