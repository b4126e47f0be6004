"""Statistics in their own file: openpi's norm_stats.json, or a LeRobot dataset's stats.json."""

from collections.abc import Collection
from dataclasses import fields
from pathlib import Path
from typing import Any

from pi0_model.errors import SetupError
from pi0_model.recipe import Recipe, Statistics, Vector
from pi0_model.recipe.draft import Draft
from pi0_model.typed_json import convert, read_object

FILE = "norm_stats.json"
OPENPI_KEYS = {"state": "state", "action": "actions"}
LEROBOT_KEYS = {"state": "observation.state", "action": "action"}
NAMES = tuple(field.name for field in fields(Statistics))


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
        for file in filter(Path.is_file, (place / "meta/stats.json", place / "stats.json")):
            return file
        raise SetupError(
            f"there is no {FILE} in {place}, so the actions would not be in robot units. openpi's "
            "training saves it under assets/, and its PyTorch converter leaves that behind. Pass "
            "the file, or that folder, as --norm-stats"
        )
    named = [file for name, file in found.items() if f"/{name}".endswith(f"/{asset}")]
    first, *others = candidates = named or list(found.values())
    if any(read_object(other) != read_object(first) for other in others):
        listed = ", ".join(map(str, candidates))
        raise SetupError(
            f"pass the statistics that it trained with as --norm-stats: one of {listed}"
        )
    return first


def read(file: Path, draft: Draft) -> dict[str, dict[str, Vector]]:
    """For the state and the action, where the recipe needs them and does not give its own."""
    return _read(file, draft, [p for p in OPENPI_KEYS if not draft.overridden(f"{p}_statistics")])


def require_same_as_recipe(place: Path, draft: Draft, recipe: Recipe) -> None:
    """The recipe's own statistics win, and whoever passes others expects other actions."""
    for part, vectors in _read(choose(place, None), draft, OPENPI_KEYS).items():
        for name, given in vectors.items():
            own = getattr(getattr(recipe, f"{part}_statistics"), name, None)
            if own is not None and tuple(given[: len(own)]) != tuple(own):
                raise SetupError(
                    f"--norm-stats would not be used, since the recipe has other {part} statistics"
                )


def _read(file: Path, draft: Draft, parts: Collection[str]) -> dict[str, dict[str, Vector]]:
    document = read_object(file)
    # A LeRobot dataset's statistics are not those of openpi's transforms of that data.
    is_openpi = "norm_stats" in document or draft.get("normalization_style") == "openpi"
    if is_openpi:
        require_key(document, "norm_stats", file)
        document = convert(document["norm_stats"], dict[str, Any], f"{file}: norm_stats")
    found = {}
    for part, key in (OPENPI_KEYS if is_openpi else LEROBOT_KEYS).items():
        if part not in parts or (key not in document and not is_normalized(draft, part)):
            continue
        require_key(document, key, file)
        stored = convert(document[key], dict[str, Any], f"{file}: {key}")
        found[part] = {
            name: convert(stored[name], Vector, f"{file}: {key}.{name}")
            for name in NAMES
            if stored.get(name) is not None
        }
    return found


def is_normalized(draft: Draft, part: str) -> bool:
    is_used = part == "action" or draft.model_sees_state
    return is_used and draft.get(f"{part}_normalization") != "identity"


def require_key(found: Collection[str], key: str, file: Path | str) -> None:
    if key not in found:
        raise SetupError(
            f"{file} has no statistics under {key!r}; its keys are {sorted(found)[:20]}. If the "
            f"policy trained with those under another key, rename that key to {key!r}"
        )


def width(vectors: dict[str, Vector]) -> int:
    return max(map(len, vectors.values()), default=0)


def fit_to_robot(draft: Draft, file: Path, found: dict[str, dict[str, Vector]]) -> None:
    """Until September 2025, openpi padded them to 32 values."""
    for part, vectors in found.items():
        selected = part == "state" and draft.get("state_indices")
        field = "state_indices" if selected else f"{part}_dim"
        size = draft.selected_dim if part == "state" else draft.get("action_dim")
        _check_quantiles(draft, file, part, vectors)
        moving = max((i + 1 for i, std in enumerate(vectors.get("std", ())) if std), default=0)
        # Training on more action dimensions than the robot takes is a choice; for the state not.
        is_meant = part == "action" and draft.overridden("action_dim")
        if 0 < width(vectors) < size or (moving > size and not is_meant):
            raise SetupError(
                f"{file} has {moving if moving > size else width(vectors)} {part} dimensions, but "
                f"{field} {'selects' if selected else 'is'} {size} ({draft.origins[field]}): the "
                "config or the statistics are another robot's"
            )
        cut = {name: vector[:size] for name, vector in vectors.items()}
        draft.set("read", str(file), **{f"{part}_statistics": cut})


def _check_quantiles(draft: Draft, file: Path, part: str, vectors: dict[str, Vector]) -> None:
    needed = is_normalized(draft, part) and draft.get(f"{part}_normalization") == "quantiles"
    if needed and "mean" in vectors and "q01" not in vectors:
        raise SetupError(
            f"{file} has no quantiles for the {part}, but this config normalises by them. If the "
            'checkpoint trained with z-scores, pass --recipe with {"state_normalization": '
            '"mean_std", "action_normalization": "mean_std"}; otherwise pass its own --norm-stats'
        )
