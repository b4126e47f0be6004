"""LeRobot's config.json: what it sets, which version wrote it, and what we refuse."""

import logging
import re
from pathlib import Path
from typing import Any

from pi0_model.errors import SetupError
from pi0_model.recipe.draft import Draft
from pi0_model.typed_json import convert, read_object

log = logging.getLogger(__name__)

CONFIG = "config.json"
STATE, ACTION = "observation.state", "action"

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
    r"|device|use_amp|use_peft|push_to_hub|repo_id|private|tags|license"
    r"|gradient_checkpointing|freeze_vision_encoder|train_expert_only"
    r"|rtc_config|rtc_training_max_delay|memory_(frames|stride|temporal_attention_every)"
    r"|(pretrained|compile|optimizer|scheduler|time_sampling)_.*"
)


def read_config(folder: Path, draft: Draft) -> dict[str, Any]:
    config = read_object(folder / CONFIG)
    _refuse_other_policies(config)
    _refuse_unimplemented_options(config)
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
    if "dtype" in config:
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


def features(config: dict[str, Any], group: str) -> dict[str, dict[str, Any]]:
    found: dict[str, dict[str, Any]] = convert(
        config.get(group), dict[str, dict[str, Any]], f"{CONFIG}: {group}"
    )
    return found


def apply_training_version(config: dict[str, Any], draft: Draft) -> None:
    """LeRobot 0.4 drew the image border at -3 and padded the state before binning it."""
    affected = ["image_border", *(["prompt_state_width"] if config["type"] != "pi0" else [])]
    if (version := draft.get("lerobot_version")) is not None:
        if not (match := re.fullmatch(r"v?0\.([4-9])(\.\w+)*", version.strip())):
            raise SetupError(f'lerobot_version must look like "0.4.4" or "0.5.0", not {version!r}')
        is_04, origin = match[1] == "4", "lerobot_version"
    elif "use_relative_actions" in config:
        is_04, origin = False, f"{CONFIG}, which LeRobot 0.5.1 or later wrote"
    elif "rtc_config" not in config:
        is_04, origin = True, f"{CONFIG}, which an early LeRobot 0.4 wrote"
    elif all(map(draft.overridden, affected)):
        return
    else:
        raise SetupError(
            f"{CONFIG} fits both LeRobot 0.4 and 0.5.0, which feed the model differently "
            f"({', '.join(affected)}). Name the version that trained it: put "
            '{"lerobot_version": "0.4"} or {"lerobot_version": "0.5.0"} in a recipe.json beside '
            "the weights, or in a file given by --recipe"
        )
    padded = is_04 and config["type"] != "pi0"
    draft.set(
        "preset",
        origin,
        image_border=-3.0 if is_04 else -1.0,
        prompt_state_width=config.get("max_state_dim", 32) if padded else 0,
    )


def _read_rtc(config: dict[str, Any], draft: Draft) -> None:
    if config["type"] == "pi0_fast":
        return draft.set("preset", "pi0_fast", rtc_mode="off")
    if config.get("rtc_training_max_delay"):
        draft.set("read", CONFIG, rtc_training_max_delay=config["rtc_training_max_delay"])
    if draft.get("rtc_training_max_delay"):
        draft.set("preset", "rtc_training_max_delay", rtc_mode="trained")
    saved = convert(config.get("rtc_config") or {}, dict[str, Any], f"{CONFIG}: rtc_config")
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


def _refuse_unimplemented_options(config: dict[str, Any]) -> None:
    for key, value in config.items():
        if not value or key in _RECIPE_FIELDS or _ACCOUNTED_FOR.fullmatch(key):
            continue
        if value is True or key.startswith("use_"):
            raise SetupError(
                f"{CONFIG} turns on {key!r}, which pi0-serve does not implement. If it affects "
                f"only training, remove it from {CONFIG}"
            )
        log.warning("%s: ignoring the unknown setting %r = %r", CONFIG, key, value)


def _vector_size(config: dict[str, Any], group: str, key: str) -> int:
    shape = features(config, group).get(key, {}).get("shape")
    if not (isinstance(shape, list) and len(shape) == 1):
        raise SetupError(f"{CONFIG}: {group} must give {key!r} a shape with one axis")
    size: int = convert(shape[0], int, f"{CONFIG}: the shape of {key}")
    return size
