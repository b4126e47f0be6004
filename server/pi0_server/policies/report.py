"""What `pi0-serve --check` prints."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, fields
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray

from pi0_model.checkpoint.load import Checkpoint
from pi0_model.recipe import Recipe
from pi0_model.recipe.roles import ROLES, fields_in_use
from pi0_model.transforms.normalization import pinned_state
from pi0_model.transforms.plausibility import Plausibility
from pi0_server.policies.loading import open_with
from pi0_server.policies.settings import PolicySettings

Row = tuple[str, str]


class Report(NamedTuple):
    text: str
    recipe: Recipe


def check_checkpoint(settings: PolicySettings) -> Report:
    checkpoint = open_with(settings)
    # Reads and checks every tensor, but keeps none.
    model, fingerprint = checkpoint.load_model(torch.device("meta"), torch.float32)
    recipe, ranges = checkpoint.recipe, Plausibility(checkpoint.recipe)
    assumed, known = _settings(checkpoint)
    files = [
        ("checkpoint", str(checkpoint.folder)),
        ("tokenizer", str(checkpoint.tokenizer.path)),
        *(("action tokenizer", str(t.path)) for t in [checkpoint.action_tokenizer] if t),
        ("parameters in use", f"{sum(p.numel() for p in model.parameters()):,}"),
        ("fingerprint", fingerprint + settings.fingerprint_suffix),
    ]
    sections = {
        "A robot sends": list(_sent(recipe, ranges.state_ranges())),
        "It gets": list(_returned(recipe, ranges.action_ranges())),
        "Assumed, since the files do not say (a recipe can change them)": assumed,
        "Read from the files, or set by you": known,
        "Served from": files,
    }
    text = "\n\n".join(
        "\n".join([title, *(f"  {name:<25} {text}" for name, text in rows)])
        for title, rows in sections.items()
        if rows
    )
    return Report(text, recipe)


def _sent(recipe: Recipe, ranges: NDArray[Any] | None) -> Iterator[Row]:
    for camera in recipe.cameras:
        use = "must not be sent" if camera.use == "empty" else camera.use
        yield "camera", f"{' or '.join((camera.key, *camera.aliases))}: {use}"
    default = f"; if blank, {recipe.default_prompt!r}" if recipe.default_prompt is not None else ""
    yield "prompt", f"the task, as it was worded in training{default}"
    if not recipe.reads_state:
        yield "state", "none is needed, and any is ignored"
        return
    parts = " then ".join(f"{part.size} as {part.key}" for part in recipe.state_parts)
    split = f"; on the openpi port, {parts}" if parts else ""
    yield "state", f"{recipe.state_dim} values in {_units(recipe)}{split}"
    selected = recipe.state_indices or range(recipe.state_dim)
    notes = {selected[i]: "never moved, so it is pinned" for i in pinned_state(recipe)}
    unused = [i for i in range(recipe.state_dim) if i not in selected]
    yield from _joints(recipe.state_dim, recipe.state_names, ranges, notes, unused)


def _returned(recipe: Recipe, ranges: NDArray[Any] | None) -> Iterator[Row]:
    unknown = ", at a rate that the files do not give; set control_hz, so that robots are checked"
    rate = f", at {recipe.control_hz:g} Hz" if recipe.control_hz else unknown
    shape = f"{recipe.action_horizon} steps of {recipe.action_dim} values"
    yield "actions", f"{shape} in {_units(recipe)}{rate}"
    notes = {i: "the state is already added" for i, on in enumerate(recipe.relative_actions) if on}
    yield from _joints(recipe.action_dim, recipe.action_names, ranges, notes)


def _units(recipe: Recipe) -> str:
    return "the model's normalised units" if recipe.raw_units else "the training data's units"


def _joints(
    count: int,
    names: Sequence[str],
    ranges: NDArray[Any] | None,
    notes: dict[int, str],
    unused: Sequence[int] = (),
) -> Iterator[Row]:
    """`ranges` is [2, count]."""
    for i in range(count):
        trained = "" if ranges is None else f"{ranges[0, i]:.4g} to {ranges[1, i]:.4g}"
        text = "not used" if i in unused else "; ".join(filter(None, (trained, notes.get(i))))
        if text or names:
            yield f"  {i} {names[i] if names else ''}", text


def _settings(checkpoint: Checkpoint) -> tuple[list[Row], list[Row]]:
    """The recipe's assumed values and its known ones, but for options that are off."""
    recipe, values = checkpoint.recipe, asdict(checkpoint.recipe)
    defaults = {field.name: field.default for field in fields(Recipe)}
    shown = ("cameras", "state_names", "action_names", "state_parts")  # in the first sections
    assumed: list[Row] = []
    known: list[Row] = []
    for name in (name for name in fields_in_use(recipe) if name not in shown):
        value, origin = values[name], checkpoint.origins[name]
        if name.endswith("_statistics"):
            value = [statistic for statistic, vector in value.items() if vector]
        is_off = value == defaults[name] and (not value or value == "none")
        if is_off and not origin.startswith("preset"):
            continue
        if origin == "assumed" and ROLES[name] != "decides":
            continue
        origin = origin.replace(f"{checkpoint.folder}/", "")
        row = name, f"{json.dumps(value, ensure_ascii=False):<12}  ({origin})"
        (known if origin.startswith(("read", "set")) else assumed).append(row)
    return assumed, known
