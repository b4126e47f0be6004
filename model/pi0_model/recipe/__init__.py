"""The recipe, and how one is drafted from a checkpoint's files and the user's overrides."""

from pi0_model.recipe.recipe import (
    STATISTICS_FOR,
    Camera,
    Normalization,
    Recipe,
    RtcMode,
    RtcSchedule,
    StatePart,
    Statistics,
    Style,
    Vector,
)

__all__ = [
    "STATISTICS_FOR",
    "Camera",
    "Normalization",
    "Recipe",
    "RtcMode",
    "RtcSchedule",
    "StatePart",
    "Statistics",
    "Style",
    "Vector",
]
