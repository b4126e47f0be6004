"""The frame rate and the joints' names, which only the training dataset records."""

import logging
import os
from pathlib import Path
from typing import Any

from pi0_model.checkpoint.lerobot.config import ACTION, STATE, TRAIN_CONFIG
from pi0_model.errors import SetupError
from pi0_model.recipe.draft import Draft
from pi0_model.typed_json import convert, read_object

log = logging.getLogger(__name__)

_INFO = "meta/info.json"


def read_dataset_metadata(folder: Path, renames: dict[str, str], draft: Draft) -> None:
    """If the dataset is on this machine. Nothing is downloaded, and nothing here stops a start."""
    try:
        if file := _find_info(folder):
            draft.set("read", str(file), **_new_values(file, renames, draft))
    except (SetupError, OSError, RuntimeError, ValueError) as error:
        log.warning("ignoring the training dataset's metadata: %s", error)


def _find_info(folder: Path) -> Path | None:
    """Where LeRobot would look: under its `root`, or else among recorded and downloaded ones."""
    if not (folder / TRAIN_CONFIG).exists():
        return None
    dataset = read_object(folder / TRAIN_CONFIG).get("dataset")
    if not isinstance(dataset, dict) or not isinstance(repo_id := dataset.get("repo_id"), str):
        return None
    cache = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache")) / "huggingface"
    hub_home = Path(os.environ.get("HF_HOME", cache))
    home = Path(os.environ.get("HF_LEROBOT_HOME", hub_home / "lerobot")).expanduser()
    snapshots = home / "hub" / f"datasets--{repo_id.replace('/', '--')}" / "snapshots"
    roots = [
        *([Path(str(dataset["root"]))] if dataset.get("root") else []),
        home / repo_id,
        *sorted(snapshots.glob("*"), key=os.path.getmtime, reverse=True),
    ]
    files = (root / str(dataset.get("subfolder") or "") / _INFO for root in roots)
    return next((file for file in files if file.is_file()), None)


def _new_values(file: Path, renames: dict[str, str], draft: Draft) -> dict[str, Any]:
    info = read_object(file)
    features = convert(info.get("features"), dict[str, dict[str, Any]], f"{file}: features")
    if not (fps := convert(info.get("fps"), float, f"{file}: fps")) > 0:
        raise SetupError(f"{file}: fps is {fps}")
    # The policy's state may be another of the dataset's features, such as a pose.
    features = {renames.get(key, key): feature for key, feature in features.items()}
    values = {"control_hz": fps}
    for part, key in (("state", STATE), ("action", ACTION)):
        feature, size = features.get(key, {}), draft.get(f"{part}_dim")
        names, known = _names(feature, f"{file}: {key}"), draft.get(f"{part}_names")
        is_renamed = draft.overridden(f"{part}_names")
        if feature.get("shape") != [size] or (
            known and names not in ((), known) and not is_renamed
        ):
            raise SetupError(f"{key} in {file} is not the checkpoint's")
        if not known and len(set(names)) == len(names) == size:
            values[f"{part}_names"] = names
    return values


def _names(feature: dict[str, Any], where: str) -> tuple[str, ...]:
    names = feature.get("names") or []
    if isinstance(names, dict):  # older datasets group them, such as under "motors"
        names = [name for group in names.values() if isinstance(group, list) for name in group]
    found: tuple[str, ...] = convert(names, tuple[str, ...], where)
    return found if [len(found)] == feature.get("shape") else ()
