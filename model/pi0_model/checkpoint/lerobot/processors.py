"""LeRobot's two processor files: the steps before and after the model, and which we refuse."""

import reprlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load

from pi0_model.checkpoint import norm_stats
from pi0_model.errors import SetupError
from pi0_model.network.sizes import PolicyKind
from pi0_model.typed_json import convert, read_object

PRE, POST = "policy_preprocessor.json", "policy_postprocessor.json"

RENAME, TOKENIZE = "rename_observations_processor", "tokenizer_processor"
RELATIVE, ABSOLUTE = "relative_actions_processor", "absolute_actions_processor"
NORMALIZE, UNNORMALIZE = "normalizer_processor", "unnormalizer_processor"
_PROMPT = {
    "pi0": "pi0_new_line_processor",
    "pi05": "pi05_prepare_state_tokenizer_processor_step",
    "pi0_fast": "pi0_fast_prepare_state_tokenizer_processor_step",
}
ACTION_TOKENIZE = "action_tokenizer_processor"  # encoded the actions in training
_OLDER_NAMES = {"delta_actions_processor": RELATIVE}
# The options that each step may have. Any other is refused, since false may not be its default.
_OPTIONS = {
    RENAME: {"rename_map"},
    RELATIVE: {"enabled", "exclude_joints", "action_names"},
    ABSOLUTE: {"enabled"},
    NORMALIZE: {"eps", "features", "norm_map", "normalize_observation_keys"},
    UNNORMALIZE: {"eps", "features", "norm_map", "normalize_observation_keys"},
    TOKENIZE: {"max_length", "padding", "truncation", "tokenizer_name"},
    _PROMPT["pi0"]: set(),
    _PROMPT["pi05"]: {"max_state_dim"},
    _PROMPT["pi0_fast"]: {"max_state_dim"},
    ACTION_TOKENIZE: {
        "trust_remote_code",
        "max_action_tokens",
        "action_tokenizer_name",
        "fast_skip_tokens",
        "paligemma_tokenizer_name",
        "allow_truncation",
    },
    "to_batch_processor": set(),
    "device_processor": {"device", "float_dtype"},
}
# These are implemented only at LeRobot's default.
_DEFAULTS = (("task_key", "task"), ("padding_side", "right"), ("include_state_in_prompt", True))


@dataclass(frozen=True)
class Step:
    folder: Path
    file: str
    entry: dict[str, Any]

    def option(self, key: str, kind: Any, default: Any = None) -> Any:
        value = self.entry.get("config", {}).get(key)
        where = f"{self.file}: {self.entry['registry_name']}: {key}"
        return convert(default if value is None else value, kind, where)

    def statistics(self) -> dict[str, dict[str, list[float]]]:
        """By feature, then by statistic."""
        name = convert(self.entry.get("state_file"), str | None, f"{self.file}: state_file")
        if name is None:
            return {}
        try:
            tensors = load((self.folder / name).read_bytes())
        except (OSError, SafetensorError) as error:
            raise SetupError(
                f"cannot read {name}, the statistics of {self.file}: {error}"
            ) from error
        found: dict[str, dict[str, list[float]]] = {}
        for key, tensor in tensors.items():
            feature, _, statistic = key.rpartition(".")
            if statistic in norm_stats.NAMES:
                found.setdefault(feature, {})[statistic] = tensor.flatten().tolist()
        return found


def read_steps(folder: Path, policy: PolicyKind) -> dict[str, Step]:
    """Of both files, by name."""
    prompt = _PROMPT[policy]
    before = _read_file(
        folder,
        PRE,
        required=(NORMALIZE, prompt, TOKENIZE),
        optional=(RENAME, RELATIVE, ACTION_TOKENIZE),
    )
    after = _read_file(folder, POST, required=(UNNORMALIZE,), optional=(ABSOLUTE,))
    order = [*before, *after]
    for earlier, later in (
        *((RENAME, NORMALIZE), (RELATIVE, NORMALIZE), (UNNORMALIZE, ABSOLUTE)),
        *([(NORMALIZE, prompt)] if policy != "pi0" else []),
        (prompt, TOKENIZE),
    ):
        if earlier in order and later in order and order.index(earlier) > order.index(later):
            raise SetupError(f"the processor files run {later} before {earlier}; we cannot")
    return before | after


def _read_file(
    folder: Path, file: str, required: tuple[str, ...], optional: tuple[str, ...]
) -> dict[str, Step]:
    if not (folder / file).exists():
        raise SetupError(
            f"{folder / file} is missing. It decides how the policy normalises and tokenises: copy "
            "the whole pretrained_model folder that LeRobot saved"
        )
    listed = read_object(folder / file).get("steps")
    steps: dict[str, Step] = {}
    for entry in convert(listed, tuple[dict[str, Any], ...], f"{file}: steps"):
        name = str(entry.get("registry_name") or entry.get("class"))
        name = _OLDER_NAMES.get(name, name)
        if name not in (*required, *optional, "to_batch_processor", "device_processor"):
            raise SetupError(f"{file} has the step {name!r}, which pi0-serve does not implement")
        if name in steps and name in (*required, *optional):
            raise SetupError(f"{file} has the step {name!r} twice")
        options = convert(entry.get("config", {}), dict[str, Any], f"{file}: {name}")
        for key, value in options.items():
            if key not in _OPTIONS[name] and (key, value) not in _DEFAULTS:
                raise SetupError(
                    f"{file}: {name} sets {key!r} to {reprlib.repr(value)}, which pi0-serve does "
                    "not implement"
                )
        steps[name] = Step(folder, file, entry | {"registry_name": name})
    for name in required:
        if name not in steps:
            raise SetupError(f"{file} lacks the step {name!r}")
    return steps
