"""A real server around an engine that only waits. Figures from it are modelled, not measured.

    python -m testkit.modelled h100|serial|slow|zero ramp|still [pi0-serve flags]

Its actions are a ramp that starts from the robot's state, so a client can tell
whose chunk it got, and whether a step was skipped or repeated. A load generator's state never
follows them, so each new ramp would be a jump that a Controller drops: for that, choose `still`.
"""

import logging
import os
import sys
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import uvloop

from pi0_model.engine.interface import Result, StageTimes
from pi0_model.errors import SetupError
from pi0_model.transforms import ModelInput, Transforms
from pi0_server.batching import capacity
from pi0_server.policies.policy import Policy
from pi0_server.server import serve
from pi0_server.settings import Settings
from testkit import reference

# Seconds by batch size. The first is SGLang's published table for π0.5 on an H100.
MODELS = {
    "h100": {1: 0.052, 2: 0.065, 4: 0.092, 8: 0.147},
    "serial": {1: 0.052},
    "slow": {1: 0.4},
    "batching": {2: 0.5},
    "15ms": {1: 0.015},
    "zero": {8: 0.0},
}
SLICE_SECONDS = 0.02


class WaitingEngine:
    name = "modelled"

    def __init__(self, seconds: dict[int, float], still: bool = False) -> None:
        self._seconds, self._slope = seconds, 0 if still else 1
        self.max_batch = max(seconds)

    def cost(self, batch: int, cameras: int = 0, tokens: int = 0) -> float:
        return next(seconds for size, seconds in self._seconds.items() if size >= batch)

    def prefetch(self, items: Sequence[ModelInput]) -> None:
        """It reads no pixels."""

    def run(self, items: Sequence[ModelInput]) -> Result:
        started = time.perf_counter()
        actions = np.stack([_ramp(item, self._slope) for item in items])
        if left := max(self.cost(len(items)) - (time.perf_counter() - started), 0):
            time.sleep(left)
        return Result(actions, StageTimes(0, 0, 1e3 * (time.perf_counter() - started)))

    def check_device(self) -> None:
        """It has none."""


def _ramp(item: ModelInput, slope: int) -> np.ndarray:
    """Each row is the state; its first column counts up from there."""
    actions = np.tile(item.state, (len(item.noise), 1))
    actions[:, 0] += slope * np.arange(len(actions))
    return actions


def modelled_policy(
    seconds: dict[int, float], fingerprint: str = "modelled", still: bool = False, **recipe
) -> Policy:
    from pi0_model.checkpoint.load import open_checkpoint

    folder = reference.checkpoint("lerobot_pi0")
    checkpoint = open_checkpoint(str(folder), tokenizer=str(reference.TOKENIZER))
    recipe = replace(checkpoint.recipe, raw_units=True, **recipe)
    transforms = Transforms(recipe, checkpoint.sizes, checkpoint.tokenizer)
    return Policy(transforms, WaitingEngine(seconds, still), fingerprint)


class GivenLoader:
    """For a server of one policy, which `load` returns."""

    def __init__(self, load) -> None:
        self._load = load

    def start(self, settings, in_slice=None) -> Policy:
        return self._load()

    def prepare_to_serve(self) -> None:
        """It has no memory to manage."""

    def weight_bytes(self) -> int:
        return 0


class ModelledLoader(GivenLoader):
    """A checkpoint's name is its fingerprint. After an @ may come the name of one of MODELS."""

    def __init__(self, model: str = "h100", slices: int = 10, **options) -> None:
        policy = modelled_policy(MODELS[model], **options)
        super().__init__(lambda: policy)
        self._model, self._still = model, options.get("still", False)
        self.slices, self.failure = slices, None
        self.started, self.stopped = [], []

    def start(self, settings, in_slice=None) -> Policy:
        fingerprint, _, model = Path(settings.checkpoint).name.partition("@")
        for _ in range(self.slices if in_slice else 0):
            in_slice(partial(time.sleep, SLICE_SECONDS), SLICE_SECONDS)
        if self.failure:
            raise self.failure
        if (model := model or self._model) not in MODELS:
            raise SetupError(f"there is no model {model!r}")
        self.started.append(fingerprint)
        engine = WaitingEngine(MODELS[model], self._still)
        return replace(self._load(), engine=engine, fingerprint=fingerprint)

    def stop(self, policy, in_slice) -> None:
        self.stopped.append(policy.fingerprint)


def command(model: str, still: bool = False) -> tuple[str, ...]:
    return sys.executable, "-m", "testkit.modelled", model, "still" if still else "ramp"


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    what = [] if "--policies" in sys.argv else ["--checkpoint", "modelled"]
    settings = Settings(_cli_parse_args=[*what, *sys.argv[3:]])
    if sys.argv[1] == "serial":  # a serial server has no admission either
        capacity.fits = lambda *_: True
    options = {
        "still": sys.argv[2] == "still",
        "image_resize": os.environ.get("RESIZE", "bilinear"),
    }
    uvloop.run(serve(partial(ModelledLoader, sys.argv[1], **options), settings))
