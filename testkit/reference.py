"""The reference cases in data/."""

import json
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from PIL import Image

from pi0_client.frames import resize
from pi0_model.checkpoint.load import open_checkpoint

DATA = Path(__file__).parent / "data"
TOKENIZER = DATA / "tokenizer" / "tokenizer.model"
NAMES = ("lerobot_pi0", "lerobot_pi05", "lerobot_pi05_relative")
OPENPI = (
    *("openpi_pi0_aloha", "openpi_pi05_droid", "openpi_pi05_libero", "openpi_pi0_libero_lora"),
    *("openpi_pi0_aloha_pytorch", "openpi_pi05_droid_pytorch"),
)
FAST = ("lerobot_pi0_fast", "openpi_pi0_fast_droid")
ACTION_TOKENIZER = DATA / "tokenizer" / "fast"
AS_UPSTREAM = {
    "rope_frequencies": "exact",
    "truncate_prompt": True,
    "pin_constant_state": False,
    "allow_far_state": True,
}
TOLERANCE = {"float32": 1e-4, "bfloat16": 2e-2}
FP8_TOLERANCE = 5e-2
ROUNDED_FRAME_TOLERANCE = 2e-3


def checkpoint(name):
    return DATA / name / "checkpoint"


def about(name):
    return json.loads((DATA / name / "cases.json").read_bytes())


def extras(name):
    """What a user would pass beside the checkpoint."""
    described = about(name)
    given = {"tokenizer": str(TOKENIZER), "config": described["upstream_config"]}
    if "norm_stats" in described:
        given["norm_stats"] = DATA / name / described["norm_stats"]
    if described["policy"] == "pi0_fast":
        given["action_tokenizer"] = str(ACTION_TOKENIZER)
    return given


def open_reference(name, **changes):
    """With the recipe that upstream's outputs need."""
    opened = open_checkpoint(str(checkpoint(name)), **extras(name))
    return replace(opened, recipe=replace(opened.recipe, **AS_UPSTREAM | changes))


def relative_error(actual, expected):
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))


@dataclass
class Case:
    name: str
    images: dict
    state: np.ndarray
    prompt: str
    num_steps: int
    expected: dict

    @property
    def observation(self):
        return {"images": self.images, "state": self.state, "prompt": self.prompt}

    @property
    def noise(self):
        return self.expected.get("noise")

    @property
    def ids(self):
        """π0-FAST's, without openpi's padding after its EOS."""
        ids = self.expected["generated"].tolist()
        return ids[: ids.index(1) + 1] if 1 in ids else ids

    def prepare(self, transforms, **rtc):
        """The model's input, from unrounded pixels."""
        recipe, names = transforms.recipe, transforms.cameras.match(self.images).values()
        frames = [
            resize(self.images[name], recipe.image_size, recipe.image_resize) for name in names
        ]
        return transforms.prepare(frames, self.state, self.prompt, self.noise, **rtc)

    def error(self, actions):
        assert actions.shape == self.expected["actions"].shape
        return relative_error(actions, self.expected["actions"])


def cases(name):
    return {
        case["name"]: Case(
            case["name"],
            {key: np.array(Image.open(DATA / "frames" / f)) for key, f in case["images"].items()},
            np.concatenate([*case["state"].values()], dtype=np.float32),
            case["prompt"],
            case.get("num_steps"),
            dict(np.load(DATA / name / f"{case['name']}.npz")),
        )
        for case in about(name)["cases"]
    }
