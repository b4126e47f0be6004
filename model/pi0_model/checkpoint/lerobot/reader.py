"""A LeRobot checkpoint. At inference its processor files outrank config.json."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from pi0_model.checkpoint import norm_stats
from pi0_model.checkpoint.lerobot import peft
from pi0_model.checkpoint.lerobot.config import (
    ACTION,
    CONFIG,
    STATE,
    features,
    read_config,
)
from pi0_model.checkpoint.lerobot.dataset import read_dataset_metadata
from pi0_model.checkpoint.lerobot.processors import (
    ABSOLUTE,
    ACTION_TOKENIZE,
    NORMALIZE,
    POST,
    PRE,
    RELATIVE,
    RENAME,
    TOKENIZE,
    UNNORMALIZE,
    Step,
    read_steps,
)
from pi0_model.checkpoint.lerobot.version import apply_training_version
from pi0_model.checkpoint.safetensors_file import in_our_layout, list_weights
from pi0_model.checkpoint.stored import StoredPolicy
from pi0_model.errors import SetupError
from pi0_model.recipe.draft import Draft
from pi0_model.typed_json import convert


def read(
    folder: Path,
    draft: Draft,
    given_statistics: Path | None,
    given_base: str | Path | None,
    bucket_credentials: str,
) -> StoredPolicy:
    tokenizers = read_recipe(folder, draft, given_statistics)
    draft.finish()  # a fault in the recipe is told before an adapter's base is downloaded
    if peft.is_adapter(folder):
        listed = peft.adapted_tensors(folder, given_base, bucket_credentials)
    else:
        listed = list_weights(folder)
    if draft.get("rope_frequencies") is None:  # config.json has no dtype
        rope = "bfloat16" if any(tensor.is_bfloat16 for tensor in listed) else "exact"
        draft.set("read", "the weights' dtype", rope_frequencies=rope)
    recipe = draft.finish()
    return StoredPolicy(recipe, in_our_layout(listed, recipe.policy), *tokenizers)


def read_recipe(
    folder: Path, draft: Draft, given_statistics: Path | None = None
) -> tuple[str | None, str | None]:
    """Fill `draft`, and return the names of the text and action tokenizers."""
    config = read_config(folder, draft)
    draft.set(
        "read",
        "LeRobot's format",
        image_resize="bilinear",
        normalization_style="lerobot",
        prompt_style="lerobot",
        state_in_prompt=True,
    )
    steps = read_steps(folder, config["type"])
    renames = steps[RENAME].option("rename_map", dict[str, str], {}) if RENAME in steps else {}
    _read_cameras(config, renames, steps[NORMALIZE].statistics(), draft)
    _read_normalization(steps[NORMALIZE], steps[UNNORMALIZE], draft)
    if given_statistics:
        _read_given_statistics(given_statistics, config, draft)
    _read_relative_actions(config, steps.get(RELATIVE), steps.get(ABSOLUTE), draft)
    read_dataset_metadata(folder, renames, draft)
    tokenize = steps[TOKENIZE]
    draft.set("read", PRE, max_prompt_tokens=tokenize.option("max_length", int))
    has_new_steps = RELATIVE in steps or ABSOLUTE in steps or "artifacts" in tokenize.entry
    apply_training_version(config, has_new_steps, draft)
    key = "action_tokenizer_name"
    action_tokenizer = convert(config.get(key), str | None, f"{CONFIG}: {key}")
    # A fine-tune keeps its base's action tokenizer, whatever config.json says.
    if encode := steps.get(ACTION_TOKENIZE):
        action_tokenizer = encode.option(key, str | None, action_tokenizer)
        if (skipped := encode.option("fast_skip_tokens", int | None)) is not None:
            draft.set("read", PRE, fast_skip_tokens=skipped)
    return tokenize.option("tokenizer_name", str | None), action_tokenizer


def _read_cameras(
    config: dict[str, Any], renames: dict[str, str], dataset: Collection[str], draft: Draft
) -> None:
    inputs = features(config, "input_features")
    slots = [key for key, feature in inputs.items() if feature.get("type") == "VISUAL"]
    count = convert(config.get("empty_cameras", 0), int, f"{CONFIG}: empty_cameras")
    empty = [f"observation.images.empty_camera_{i}" for i in range(min(count, 16))]
    # A fine-tune keeps its base's cameras, but has statistics only for those of its own dataset.
    # They are under the dataset's keys, or since LeRobot 0.7 under the renamed ones.
    renamed = [sent for sent, to in renames.items() if to in slots + empty]
    recorded_cameras = {key for key in slots + empty + renamed if key in dataset}
    cameras = []
    for slot in dict.fromkeys(slots + empty):
        names = [sent for sent, to in renames.items() if to == slot]
        if recorded_cameras:
            was_trained = not recorded_cameras.isdisjoint([slot, *names])
        else:
            was_trained = slot not in empty or bool(names)
        use = "optional" if was_trained else "empty"
        # Keys that the map does not mention pass through, so the model's own key works too.
        names += [slot] if slot not in renames else []
        if names:
            cameras.append({"key": names[0], "aliases": names[1:], "use": use})
    cameras += [
        {"key": sent, "use": "ignored"}
        for sent, to in renames.items()
        if to not in slots + empty and "image" in to
    ]
    draft.set("read", f"{CONFIG} and {PRE}" if renames else CONFIG, cameras=cameras)


def _read_normalization(forward: Step, inverse: Step, draft: Draft) -> None:
    visual = forward.option("norm_map", dict[str, str], {}).get("VISUAL", "IDENTITY")
    if visual != "IDENTITY":
        raise SetupError(f"{PRE} normalises VISUAL by {visual}; only IDENTITY is implemented")
    eps = forward.option("eps", float, 1e-8)
    if inverse.option("eps", float, 1e-8) != eps:
        raise SetupError(f"{PRE} and {POST} have different values of eps")
    draft.set("read", PRE, normalization_eps=eps)

    for part, key, step in (("state", STATE, forward), ("action", ACTION, inverse)):
        mode = step.option("norm_map", dict[str, str], {}).get(part.upper(), "IDENTITY").lower()
        by_feature = step.statistics()
        stored = by_feature.get(key, {})
        if part == "state":
            if STATE not in step.option("normalize_observation_keys", tuple[str, ...], [STATE]):
                mode = "identity"
            if STATE not in step.option("features", dict[str, Any], {}):
                stored = {}  # LeRobot skips a feature that the step does not list
        draft.set("read", step.file, **{f"{part}_normalization": mode})
        is_given = draft.get("raw_units") or draft.overridden(f"{part}_statistics")
        if by_feature and not is_given and norm_stats.is_normalized(draft, part):
            norm_stats.require_key(by_feature, key, step.entry["state_file"])
        if stored:
            draft.set("read", step.entry["state_file"], **{f"{part}_statistics": stored})
        if stored and part == "state":
            # A fine-tune's config.json keeps its base's state shape, which LeRobot never checks.
            draft.set("read", step.entry["state_file"], state_dim=len(next(iter(stored.values()))))


def _read_given_statistics(place: Path, config: dict[str, Any], draft: Draft) -> None:
    if draft.get("state_statistics") and draft.get("action_statistics"):
        raise SetupError(
            "--norm-stats is for a checkpoint without statistics, and this one has those that it "
            "trained with. To replace them, give state_statistics and action_statistics in a recipe"
        )
    file = norm_stats.choose(place, None)
    found = norm_stats.read(file, draft)
    found = {part: each for part, each in found.items() if not draft.get(f"{part}_statistics")}
    for part, vectors in found.items():
        # A base model's config.json gives the padded size, not a robot's.
        if vectors and draft.get(f"{part}_dim") == config.get(f"max_{part}_dim", 32):
            size = min(norm_stats.width(vectors), draft.get(f"{part}_dim"))
            draft.set("read", str(file), **{f"{part}_dim": size})
    norm_stats.fit_to_robot(draft, file, found)


def _read_relative_actions(
    config: dict[str, Any], relative: Step | None, absolute: Step | None, draft: Draft
) -> None:
    subtracts, adds = (bool(s and s.option("enabled", bool, False)) for s in (relative, absolute))
    declared = bool(config.get("use_relative_actions"))
    if (subtracts != adds or (declared and not adds)) and not draft.overridden("relative_actions"):
        raise SetupError(
            f"the files disagree on relative actions: use_relative_actions is {declared}, "
            f"{RELATIVE} {subtracts} and {ABSOLUTE} {adds}. Say how it was trained with "
            "relative_actions in a recipe: one true or false for each action dimension"
        )
    mask = []
    if relative and subtracts:
        size = draft.get("action_dim")
        excluded = [s.lower() for s in relative.option("exclude_joints", tuple[str, ...], []) if s]
        names = relative.option("action_names", tuple[str, ...], [])[:size]
        mask = [not any(part in name.lower() for part in excluded) for name in names]
        mask += [True] * (size - len(mask))
    draft.set("read", PRE, relative_actions=mask)
