"""openpi's checkpoints: Orbax from JAX, and safetensors from its PyTorch converter or trainer."""

from collections.abc import Mapping
from pathlib import Path

from pi0_model.checkpoint import norm_stats, safetensors_file
from pi0_model.checkpoint.openpi import questions
from pi0_model.checkpoint.openpi.presets import Weights, apply_presets, check_relative_actions
from pi0_model.checkpoint.stored import StoredPolicy, StoredTensor
from pi0_model.errors import SetupError
from pi0_model.network.sizes import PolicyKind
from pi0_model.recipe.draft import Draft
from pi0_model.typed_json import read_object

_SAVE_RECORD = "_CHECKPOINT_METADATA"
_ACTION_TOKENIZER = "physical-intelligence/fast"


def wrote(folder: Path) -> bool:
    if (folder / "policy_preprocessor.json").exists():
        return False
    config = _converter_config(folder)
    return "type" not in config and (
        not config or "action_expert_variant" in config or (folder / "params").is_dir()
    )


def read(source: str, folder: Path, draft: Draft, given_statistics: Path | None) -> StoredPolicy:
    read_weights = _read_orbax if _uses_jax_weights(folder) else _read_pytorch
    tensors, lora = read_weights(folder, draft)
    policy = _policy_of(tensors)
    draft.set("read", "the tensor names", policy=policy)
    output = tensors.get("action_out_proj.bias")
    weights = Weights(policy, lora, sum(output.shape) if output else 0)
    config = apply_presets(source, weights, norm_stats.find_all(folder), draft, _saved_at(folder))
    horizon = _converter_config(folder).get("action_horizon")
    if horizon not in (None, draft.get("action_horizon")):
        reason = (
            f"it was converted with a config whose horizon is {horizon!r}, but this config's is "
            f"{draft.get('action_horizon')}, so check that --config is the one that trained it"
        )
        likely = f"{draft.get('action_horizon')} (if this config is right)"
        questions.ask(draft, reason, ["action_horizon"], likely)
    if not (draft.gives_statistics or draft.get("raw_units")):
        file = norm_stats.choose(given_statistics or folder, config.asset if config else None)
        found = norm_stats.read(file, draft)
        norm_stats.fit_to_robot(draft, file, found)
        questions.ask_about_padding(draft, norm_stats.width(found.get("state", {})))
        if config:
            check_relative_actions(source, config, draft)
    draft.set("preset", "action_horizon", n_action_steps=draft.get("action_horizon"))
    action_tokenizer = (config.action_tokenizer if config else None) or _ACTION_TOKENIZER
    return StoredPolicy(draft.finish(), tensors, action_tokenizer_name=action_tokenizer)


def _uses_jax_weights(folder: Path) -> bool:
    """Beside their conversion they are the better copy, since that is rounded and has no LoRA."""
    if not (folder / "params").is_dir():
        return False
    if safetensors_file.has_weights(folder) and not _is_conversion(folder):
        raise SetupError(
            f"{folder} has both JAX weights (params/) and PyTorch weights, and nothing shows that "
            "they are the same policy. Move away the ones that should not be served"
        )
    return True


def _is_conversion(folder: Path) -> bool:
    """Only the converter writes a config.json, and only the PyTorch trainer a metadata.pt."""
    return bool(_converter_config(folder)) and not (folder / "metadata.pt").exists()


def _read_orbax(folder: Path, draft: Draft) -> tuple[dict[str, StoredTensor], bool]:
    from pi0_model.checkpoint.openpi import jax_names, orbax  # so that others need no tensorstore

    arrays = orbax.Arrays(folder / "params")
    if jax_names.has_lora_of_own_rank(arrays):
        reason = "the LoRA's rank is not openpi's own, and its alpha is not recorded"
        questions.ask(draft, reason, ["lora_scale"])
    scale = draft.get("lora_scale")
    tensors = jax_names.in_our_layout(arrays, 1.0 if scale is None else scale)
    if shape := arrays.shapes.get(jax_names.VISION_QUERY_BIAS):
        draft.set("read", "the tensor shapes", vision_heads=shape[1])
    draft.set("preset", "JAX", rope_frequencies="exact")
    return tensors, jax_names.has_lora(arrays)


def _read_pytorch(folder: Path, draft: Draft) -> tuple[dict[str, StoredTensor], bool]:
    converted = _converter_config(folder)
    if any("lora" in str(converted.get(f"{p}_variant")) for p in ("paligemma", "action_expert")):
        raise SetupError(
            f"{folder} was converted from a LoRA checkpoint, and openpi's converter drops the "
            "adapters: serve the checkpoint with the params/ folder instead"
        )
    listed = safetensors_file.list_weights(folder)
    if any(tensor.name.startswith("model.") for tensor in listed):
        raise SetupError(
            f"{folder} has LeRobot's weights, but no config.json; copy the whole folder"
        )
    is_pi05 = any(tensor.name.startswith("time_mlp_") for tensor in listed)
    tensors = safetensors_file.in_our_layout(listed, "pi05" if is_pi05 else "pi0")
    # The trainer rounds its RoPE table with its weights; the converter's precision is only storage.
    is_trained = not _is_conversion(folder)
    rounded = is_trained and any(t.is_bfloat16 for t in listed)
    origin = "the dtype that PyTorch trained in" if is_trained else "a conversion from JAX"
    draft.set("read", origin, rope_frequencies="bfloat16" if rounded else "exact")
    return tensors, False


def _saved_at(folder: Path) -> float:
    """In Unix seconds."""
    for file in filter(Path.exists, (folder / _SAVE_RECORD, folder / "params" / _SAVE_RECORD)):
        if type(nanoseconds := read_object(file).get("commit_timestamp_nsecs")) is int:
            return nanoseconds / 1e9
    return questions.UNDATED


def _converter_config(folder: Path) -> dict[str, object]:
    return read_object(folder / "config.json") if (folder / "config.json").exists() else {}


def _policy_of(tensors: Mapping[str, StoredTensor]) -> PolicyKind:
    expert = [name for name in tensors if name.startswith("expert.")]
    if not expert and "action_in_proj.weight" not in tensors:
        return "pi0_fast"
    return "pi05" if any(".dense." in name for name in expert) else "pi0"
