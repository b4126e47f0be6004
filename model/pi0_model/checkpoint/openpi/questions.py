"""What an openpi checkpoint cannot tell, and where a wrong guess would change its actions."""

import math
from datetime import datetime, timezone

from pi0_model.errors import SetupError
from pi0_model.recipe.draft import Draft
from pi0_model.recipe.recipe import ALOHA_DIMENSIONS

# When openpi changed ALOHA's gripper conversion, and moved π0-FAST on LIBERO to quantiles.
JULY_2025, SEPTEMBER_2025 = (datetime(2025, m, 1, tzinfo=timezone.utc).timestamp() for m in (7, 9))
UNDATED = math.inf

ROBOT = ("cameras", "state_dim", "action_dim", "action_horizon", "relative_actions")
# Whoever sets one of these wrote an inputs transform, whichever config they began from.
_OWN_INPUTS = ("cameras", "state_dim", "state_parts", "state_indices")
# For each question, the recipe's line with its commonest answer, and when to give another.
_LINES = {
    "cameras": '[{"key": "top", "use": "required"}] (each one, in the model\'s order)',
    "state_dim": "8 (the values that a robot sends)",
    "action_dim": "7 (the values that a robot gets)",
    "action_horizon": "50 (the config's)",
    "relative_actions": "[] (or the DeltaActions mask)",
    "state_in_prompt": "true (or false, if discrete_state_input was off)",
    "black_slots": "[] (or the camera slots that the inputs transform fills with zeros)",
    "robot_conversion": (
        '"aloha" (or "aloha_before_july_2025" for openpi\'s older gripper conversion, or "none" '
        "without adapt_to_pi)"
    ),
    "state_normalization": '"quantiles" (or "mean_std", if it trained with z-scores)',
    "action_normalization": '"quantiles" (likewise "mean_std" for z-scores)',
    "prompt_state_width": "0 (or the statistics' width, if the inputs transform pads the state)",
    "lora_scale": "1 (or lora_alpha divided by the rank, if they differ)",
}


def for_own_config(draft: Draft) -> list[str]:
    """openpi's own configs, or its forks', differ in each of these."""
    policy = draft.get("policy")
    asked = [*ROBOT, *{"pi0": [], "pi05": ["state_in_prompt"], "pi0_fast": ["black_slots"]}[policy]]
    if draft.selected_dim == draft.get("action_dim") == ALOHA_DIMENSIONS:
        asked += ["robot_conversion"]
    if policy != "pi0":  # π0 has always had z-scores
        asked += normalization(draft)
    return asked


def normalization(draft: Draft) -> list[str]:
    parts = ("state", "action") if draft.model_sees_state else ("action",)
    return [] if draft.get("raw_units") else [f"{part}_normalization" for part in parts]


def ask_about_padding(draft: Draft, statistics_width: int) -> None:
    is_in_prompt = draft.get("policy") != "pi0" and draft.model_sees_state
    is_padded = statistics_width > draft.selected_dim
    if is_in_prompt and is_padded and any(map(draft.overridden, _OWN_INPUTS)):
        reason = f"the state's statistics are padded to {statistics_width} values"
        ask(draft, f"{reason}, and the state in its prompt may have been", ["prompt_state_width"])


def ask(draft: Draft, reason: str, fields: list[str], likely: str | None = None) -> None:
    """Refuse, unless the recipe has answered. `likely` replaces the commonest answer."""
    if unanswered := [field for field in fields if not draft.overridden(field)]:
        lines = "; ".join(f'"{field}": {likely or _LINES[field]}' for field in unanswered)
        raise SetupError(
            f"{reason}. Add to a recipe.json beside the weights, or to --recipe: {lines}"
        )
