"""Train the demo policy from scratch: python -m pi0_demo.train FOLDER"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import tokenizers
import torch

from pi0_demo import demonstrations
from pi0_demo.cameras import SIDE
from pi0_demo.world import COLOURS, HZ, PROMPTS
from pi0_model.checkpoint.saved import save_checkpoint
from pi0_model.network.siglip import Siglip
from pi0_model.network.sizes import GemmaSizes, ModelSizes, VisionSizes
from pi0_model.recipe import Camera, Recipe, Statistics
from pi0_model.training.parameters import new_model
from pi0_model.training.trainer import Options, train
from pi0_model.transforms import Transforms
from pi0_model.transforms.tokenizer import Tokenizer, load_tokenizer

STEPS, BATCH, HORIZON = 20_000, 96, 50
_PATCH, _VISION_HEADS = 16, 2
_NAMES, _RELATIVE = ("x", "y", "opening"), (True, True, False)


def make_tokenizer(folder: Path) -> Tokenizer:
    words = sorted({word for p in PROMPTS for c in COLOURS for word in p.format(c).split()})
    vocabulary = {word: i for i, word in enumerate(["<unk>", "<bos>", *words])}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="<unk>"))
    backend.normalizer = tokenizers.normalizers.Lowercase()
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    backend.save(str(folder / "tokenizer.json"))
    return load_tokenizer(folder)


def make_sizes(vocabulary: int) -> ModelSizes:
    gemma = GemmaSizes(width=64, depth=3, mlp_width=128, heads=2, head_dim=32)
    vision = VisionSizes(64, 1, 128, _VISION_HEADS, _PATCH, tokens=(SIDE // _PATCH) ** 2)
    return ModelSizes("pi0", vision, gemma, gemma, vocabulary, len(_NAMES), len(_NAMES))


def make_recipe() -> Recipe:
    sample = next(demonstrations.batches(4096, HORIZON))
    states, actions = np.array([e.state for e in sample]), np.array([e.actions for e in sample])
    moves = (actions - (states * _RELATIVE)[:, None]).reshape(-1, len(_NAMES))
    state_statistics, action_statistics = (
        Statistics(*(tuple(v.round(4).tolist()) for v in (x.mean(0, float), x.std(0, float))))
        for x in (states, moves)
    )
    return Recipe(
        policy="pi0",
        cameras=(Camera("top", use="required"), Camera("wrist", use="required")),
        image_size=SIDE,
        vision_heads=_VISION_HEADS,
        state_dim=len(_NAMES),
        state_names=_NAMES,
        state_normalization="mean_std",
        state_statistics=state_statistics,
        action_dim=len(_NAMES),
        action_names=_NAMES,
        action_normalization="mean_std",
        action_statistics=action_statistics,
        relative_actions=_RELATIVE,
        max_prompt_tokens=16,
        action_horizon=HORIZON,
        control_hz=HZ,
        min_period=0.05,
        num_steps=20,  # with 10, one chunk in a few hundred blends both paths, and meets the wall
        rtc_training_max_delay=HORIZON // 2,  # so that `--rtc trained` can be compared too
    )


@torch.no_grad()
def start_from_colour_filters(vision: Siglip) -> None:
    """A real π0 starts from a pretrained SigLIP. From noise, this one takes hours to see a puck.

    Each filter becomes a random mix of the three colour contrasts, flat and ramped along each axis.
    """
    random, width = torch.Generator().manual_seed(0), vision.sizes.width
    ramp = torch.linspace(-1, 1, _PATCH).expand(_PATCH, -1)
    shapes = torch.stack([torch.ones_like(ramp), ramp, ramp.T])
    mix = torch.randn(width, 3, len(shapes), generator=random)
    contrasts = mix - mix.mean(1, keepdim=True)
    vision.patches.weight.mul_(0.3).add_(
        torch.einsum("wcs,syx->wcyx", contrasts, shapes), alpha=0.2
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new folder for the checkpoint")
    parser.add_argument("--steps", type=int, default=STEPS)
    arguments = parser.parse_args()
    if arguments.folder.exists():
        parser.error(f"{arguments.folder} exists already")
    with tempfile.TemporaryDirectory() as scratch:
        tokenizer, recipe = make_tokenizer(Path(scratch)), make_recipe()
        model = new_model(make_sizes(tokenizer.vocabulary))
        start_from_colour_filters(model.vision)
        options = Options(
            steps=arguments.steps,
            learning_rate=3e-3,
            optimizer="muon",
            bfloat16=torch.cpu._is_avx512_bf16_supported(),
            compile=True,
        )
        transforms = Transforms(recipe, model.sizes, tokenizer)
        batches = demonstrations.batches(BATCH, HORIZON)
        started, losses = time.monotonic(), []
        for step, loss in enumerate(train(model, transforms, batches, options), 1):
            losses.append(loss)
            if step % 500 == 0:
                minutes, mean = (time.monotonic() - started) / 60, statistics.fmean(losses[-500:])
                print(
                    f"step {step} of {options.steps}: loss {mean:.4f}, {minutes:.1f} min",
                    flush=True,
                )
        save_checkpoint(arguments.folder, model, recipe, tokenizer)


if __name__ == "__main__":
    main()
