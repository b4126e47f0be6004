"""openpi's norm_stats.json: finding the right one, and fitting it to the robot."""

from pathlib import Path
from typing import Any

from pi0_model.errors import SetupError
from pi0_model.recipe import Vector
from pi0_model.recipe.draft import Draft
from pi0_model.typed_json import convert, read_object

FILE = "norm_stats.json"


def find_all(folder: Path) -> dict[str, Path]:
    """By asset id, which may be several folders deep."""
    return {
        file.parent.relative_to(folder).as_posix().removeprefix("assets/"): file
        for file in sorted(folder.rglob(FILE))
        if not any(part.startswith(".") for part in file.relative_to(folder).parts)
    }


def choose(place: Path, asset: str | None) -> Path:
    if place.is_file():
        return place
    if not place.exists():
        raise SetupError(f"--norm-stats: there is nothing at {place}")
    found = find_all(place)
    if not found:
        raise SetupError(
            f"there is no {FILE} in {place}, so the actions would not be in robot units. Training "
            "saves it under assets/, and openpi's PyTorch converter leaves that behind. Pass the "
            "file, or that folder, as --norm-stats"
        )
    named = [file for name, file in found.items() if f"/{name}".endswith(f"/{asset}")]
    first, *others = candidates = named or list(found.values())
    if any(read_object(other) != read_object(first) for other in others):
        listed = ", ".join(map(str, candidates))
        raise SetupError(
            f"pass the statistics that it trained with as --norm-stats: one of {listed}"
        )
    return first


def read_into(draft: Draft, file: Path, is_custom: bool = False) -> None:
    kind = dict[str, dict[str, Vector | None]]
    stored = convert(read_object(file).get("norm_stats"), kind, f"{file}: norm_stats")
    for part, key in (("state", "state"), ("action", "actions")):
        if draft.overridden(f"{part}_statistics"):
            continue
        vectors = {name: v for name, v in stored.get(key, {}).items() if v is not None}
        _check(draft, file, part, vectors)
        if part == "state" and is_custom:
            _ask_about_padding(draft, len(vectors.get("mean", ())))
        size = draft.get(f"{part}_dim")  # until September 2025 they were padded to 32
        draft.set(
            "read", str(file), **{f"{part}_statistics": {n: v[:size] for n, v in vectors.items()}}
        )


def _check(draft: Draft, file: Path, part: str, vectors: dict[str, Any]) -> None:
    if (
        draft.get(f"{part}_normalization") == "quantiles"
        and "mean" in vectors
        and "q01" not in vectors
    ):
        raise SetupError(
            f"{file} has no quantiles for the {part}, but this config normalises by them. If the "
            'checkpoint trained with z-scores, pass --recipe with {"state_normalization": '
            '"mean_std", "action_normalization": "mean_std"}; otherwise pass its own --norm-stats'
        )
    size, spreads = draft.get(f"{part}_dim"), vectors.get("std", ())
    moving = max((i + 1 for i, spread in enumerate(spreads) if spread), default=0)
    # Training on more action dimensions than the robot takes is a choice; for the state it is not.
    is_meant = part == "action" and draft.overridden("action_dim")
    if 0 < len(spreads) < size or (moving > size and not is_meant):
        raise SetupError(
            f"{file} has {moving if moving > size else len(spreads)} {part} dimensions, but "
            f"{part}_dim is {size} ({draft.origins[f'{part}_dim']}): the config or the statistics "
            "are another robot's"
        )


def _ask_about_padding(draft: Draft, width: int) -> None:
    in_prompt = draft.get("policy") != "pi0" and draft.get("state_in_prompt") is not False
    if in_prompt and width > draft.get("state_dim") and not draft.overridden("prompt_state_width"):
        raise SetupError(
            f"the state's statistics are padded to {width} values, and its prompt may have been. "
            f"Set prompt_state_width in the recipe: {width} if your inputs transform pads the "
            "state, and 0 if not"
        )
