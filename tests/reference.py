"""The reference cases in data/. The benchmarks and the demo read them too."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from pi0_client.frames import resize

DATA = Path(__file__).parent / "data"
TOKENIZER = DATA / "tokenizer" / "tokenizer.model"
NAMES = ("lerobot_pi0", "lerobot_pi05", "lerobot_pi05_relative")
AS_UPSTREAM = {"rope_frequencies": "exact", "truncate_prompt": True, "pin_constant_state": False}
TOLERANCE = {"float32": 1e-4, "bfloat16": 2e-2}
ROUNDED_FRAME_TOLERANCE = 2e-3


def checkpoint(name):
    return DATA / name / "checkpoint"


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
        return self.expected["noise"]

    def prepare(self, transforms, **rtc):
        """The model's input, from unrounded pixels."""
        names = transforms.cameras.match(self.images).values()
        frames = [resize(self.images[name], transforms.recipe.image_size) for name in names]
        return transforms.prepare(frames, self.state, self.prompt, self.noise, **rtc)

    def error(self, actions):
        assert actions.shape == self.expected["actions"].shape
        return relative_error(actions, self.expected["actions"])


def cases(name):
    return {
        case["name"]: Case(
            case["name"],
            {key: np.array(Image.open(DATA / "frames" / f)) for key, f in case["images"].items()},
            np.array(case["state"]["observation.state"], np.float32),
            case["prompt"],
            case["num_steps"],
            dict(np.load(DATA / name / f"{case['name']}.npz")),
        )
        for case in json.loads((DATA / name / "cases.json").read_bytes())["cases"]
    }
