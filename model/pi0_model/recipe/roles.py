"""What each field of a recipe does for a given policy."""

from typing import get_args, get_type_hints

from pi0_model.recipe.recipe import ALOHA_DIMENSIONS, Recipe, Role


def _declared_roles() -> dict[str, Role]:
    roles = {}
    for name, hint in get_type_hints(Recipe, include_extras=True).items():
        roles[name] = getattr(hint, "__metadata__", [None])[0]
        if roles[name] not in get_args(Role):
            raise TypeError(f"annotate Recipe.{name} with Decides, Refuses or Describes")
    return roles


ROLES = _declared_roles()


def fields_in_use(recipe: Recipe) -> list[str]:
    """All but those that this policy never looks at."""
    is_fast, normalizes = recipe.policy == "pi0_fast", not recipe.raw_units
    used_if = {
        "num_steps min_period max_period rtc_mode": not is_fast,
        "max_decoding_steps fast_skip_tokens require_action_prefix": is_fast,
        "zero_fill_short_chunks truncate_long_chunks": is_fast,
        "black_slots": is_fast or bool(recipe.black_slots),
        "rtc_schedule rtc_max_guidance_weight rtc_execution_horizon": (
            recipe.rtc_mode in ("guided", "exact")
        ),
        "rtc_training_max_delay": recipe.rtc_mode == "trained",
        "state_in_prompt": recipe.policy != "pi0",
        "prompt_state_width": recipe.prompt_has_state,
        "state_dim state_indices state_parts state_names allow_far_state": recipe.reads_state,
        "state_normalization state_statistics pin_constant_state": (
            normalizes and recipe.model_sees_state
        ),
        "action_normalization action_statistics normalization_style normalization_eps": normalizes,
        "robot_conversion": recipe.action_dim == ALOHA_DIMENSIONS,
    }
    unused = {name for names, used in used_if.items() if not used for name in names.split()}
    return [name for name in ROLES if name not in unused]
