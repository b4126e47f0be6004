"""Moments from a LeRobot dataset, each with the actions that followed it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from lerobot.datasets import LeRobotDataset, LeRobotDatasetMetadata
from lerobot.utils.constants import ACTION, OBS_STATE
from numpy.typing import NDArray
from tqdm import tqdm

from pi0_client.frames import as_pixels

Array = NDArray[Any]


@dataclass(frozen=True)
class Moment:
    episode: int
    frame: int
    images: dict[str, Array]  # by the dataset's key
    state: Array
    prompt: str
    actions: Array  # [steps, action_dim], from this frame to the end of its episode


@dataclass(frozen=True)
class Recording:
    name: str
    fps: float
    state_names: list[str]  # empty if the dataset has none
    action_names: list[str]
    moments: list[Moment]


def read_recording(source: str, episodes: int, frames: int, horizon: int) -> Recording:
    """`frames` moments, evenly spread over `episodes` episodes, which are evenly spread too."""
    repo_id, root = _locate(source)
    meta = LeRobotDatasetMetadata(repo_id, root)
    if missing := [key for key in (OBS_STATE, ACTION) if key not in meta.features]:
        raise ValueError(f"{source} has no {missing}; its features are {list(meta.features)}")
    if not meta.total_episodes:
        raise ValueError(f"{source} has no episodes")
    chosen = _spread(np.arange(meta.total_episodes), episodes)
    dataset = LeRobotDataset(repo_id, root, episodes=chosen, return_uint8=True)
    table = dataset.select_columns([ACTION, "episode_index"]).with_format("numpy")[:]
    actions, episode_of = table[ACTION].reshape(len(dataset), -1), table["episode_index"]
    ends = np.searchsorted(episode_of, episode_of, side="right")
    # Near an episode's end there is too little left to compare a chunk with.
    steps_left = ends - np.arange(len(ends))
    usable = np.flatnonzero(steps_left >= min(horizon, steps_left.max()))
    depth = getattr(meta, "depth_keys", ())
    cameras = [key for key in meta.camera_keys if key not in depth]
    moments = []
    for index in tqdm(_spread(usable, frames), "reading frames", leave=False):
        item = dataset[index]
        moments.append(
            Moment(
                int(item["episode_index"]),
                int(item["frame_index"]),
                {key: as_pixels(item[key], key) for key in cameras},
                item[OBS_STATE].numpy().reshape(-1),
                item["task"],
                actions[index : ends[index]],
            )
        )
    state_names, action_names = (_names(meta.features[key]) for key in (OBS_STATE, ACTION))
    return Recording(source, meta.fps, state_names, action_names, moments)


def _locate(source: str) -> tuple[str, Path | None]:
    folder = Path(source).expanduser()
    if (folder / "meta/info.json").is_file():
        return folder.resolve().name, folder
    if folder.exists() or source.count("/") != 1 or source.startswith((".", "/", "~")):
        raise ValueError(f"{source} is neither a folder with meta/info.json nor a Hub dataset's id")
    return source, None


def _spread(values: Array, most: int) -> list[int]:
    count = min(most, len(values))
    return [int(values[(2 * i + 1) * len(values) // (2 * count)]) for i in range(count)]


def _names(feature: dict[str, Any]) -> list[str]:
    names = feature.get("names") or []
    if isinstance(names, dict):  # older datasets group them, such as under "motors"
        names = [name for group in names.values() if isinstance(group, list) for name in group]
    return list(names) if len(names) == feature["shape"][0] else []
