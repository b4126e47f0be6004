"""Have `lerobot-train` write one run of each kind, and record LeRobot's actions for dataset frames.

It runs in LeRobot's own environment: python train_runs.py FOLDER TOKENIZERS
Only the network's sizes and the tokenizers are stand-ins.
"""

import itertools
import shutil
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from lerobot.configs.policies import PreTrainedConfig
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from lerobot.policies.factory import get_policy_class, make_pre_post_processors
from lerobot.policies.molmoact2.molmoact2_hf_model.action_tokenizer import UniversalActionProcessor
from lerobot.policies.pi0 import modeling_pi0
from lerobot.policies.pi0_fast import modeling_pi0_fast
from lerobot.policies.pi05 import modeling_pi05
from lerobot.scripts import lerobot_train
from peft import PeftModel
from transformers import AutoProcessor

FOLDER, TOKENIZERS = map(Path, sys.argv[1:3])
JOINTS = ["pan.pos", "lift.pos", "elbow.pos", "wrist.pos", "locked.pos", "gripper.pos"]
CAMERAS = {"observation.images.wrist": (224, 224, 3), "observation.images.front": (96, 128, 3)}
TASKS, EPISODE_FRAMES, SAMPLED_FRAMES = ("fold the towel", "pick up the red cube"), 12, (0, 7, 20)
VOCABULARY, WIDTH = 1280, 64

BASE = FOLDER / "pi0/checkpoints/last/pretrained_model"
NEW = (
    f"--policy.text_tokenizer_name={TOKENIZERS / 'hf'}",
    "--policy.chunk_size=10",
    "--policy.n_action_steps=10",
)
RUNS = {
    "pi0": ("--policy.type=pi0", *NEW),
    "pi0_bfloat16": ("--policy.type=pi0", *NEW, "--policy.dtype=bfloat16"),
    "pi0_lora": (f"--policy.path={BASE}", "--peft.method_type=LORA", "--peft.r=4"),
    "pi05_averaged": (
        "--policy.type=pi05",
        *NEW,
        "--ema.type=constant",
        "--policy.empty_cameras=1",
    ),
    "pi05_relative": (
        *("--policy.type=pi05", *NEW, "--policy.use_relative_actions=true"),
        "--policy.rtc_training_max_delay=3",
    ),
    "pi0_fast": (
        *("--policy.type=pi0_fast", *NEW, "--policy.max_decoding_steps=12"),
        f"--policy.action_tokenizer_name={TOKENIZERS / 'fast'}",
        *("--policy.max_action_tokens=64", "--policy.tokenizer_max_length=64"),
    ),
}


def shrink_the_networks():
    def small_gemma(config):
        config.update({"vocab_size": VOCABULARY, "num_hidden_layers": 2, "hidden_size": WIDTH})
        config.update({"intermediate_size": 2 * WIDTH, "head_dim": WIDTH // 8})
        config.initializer_range = WIDTH**-0.5  # so that every input moves the actions
        return config

    def small_paligemma(build, config):
        small_gemma(config.text_config)
        vision = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
        config.vision_config.update(vision | {"projection_dim": WIDTH})
        config.vocab_size = config.image_token_index = VOCABULARY
        return build(config=config)

    def small_expert(build, config):
        return build(config=small_gemma(config))

    def small_variant(look_up, name):
        variant = look_up(name)
        variant.width, variant.depth = WIDTH, 2
        return variant

    for module in (modeling_pi0, modeling_pi05, modeling_pi0_fast):
        for name, smaller in (
            ("PaliGemmaForConditionalGenerationWithPiGemma", small_paligemma),
            ("PiGemmaForCausalLM", small_expert),
            ("get_gemma_config", small_variant),
        ):
            if hasattr(module, name):
                setattr(module, name, partial(smaller, getattr(module, name)))
    # The released action tokenizer brings its code from the Hub. LeRobot has a copy of that class.
    AutoProcessor.from_pretrained = lambda name, **_: UniversalActionProcessor.from_pretrained(name)


def write_dataset():
    """Joints in degrees, one of which never moves."""
    joints = {"dtype": "float32", "shape": (len(JOINTS),), "names": JOINTS}
    features = {"observation.state": joints, "action": joints} | {
        key: {"dtype": "image", "shape": shape, "names": ["height", "width", "channels"]}
        for key, shape in CAMERAS.items()
    }
    dataset = LeRobotDataset.create("lab/toy", 30, features, FOLDER / "dataset", use_videos=False)
    random = np.random.default_rng(0)
    for task in TASKS:
        path = random.normal(0, 4, (EPISODE_FRAMES + 1, len(JOINTS))).cumsum(0).astype(np.float32)
        path[:, JOINTS.index("locked.pos")] = 7.5
        for state, action in itertools.pairwise(path):
            frames = {
                key: random.integers(0, 256, (height // 16, width // 16, 3), np.uint8)
                .repeat(16, 0)
                .repeat(16, 1)
                for key, (height, width, _) in CAMERAS.items()
            }
            dataset.add_frame(frames | {"observation.state": state, "action": action, "task": task})
        dataset.save_episode()
    dataset.finalize()
    return LeRobotDataset("lab/toy", FOLDER / "dataset")


def train(name, flags):
    sys.argv = [
        *("lerobot-train", *flags, f"--output_dir={FOLDER / name}"),
        *("--dataset.repo_id=lab/toy", f"--dataset.root={FOLDER / 'dataset'}"),
        *("--steps=4", "--save_freq=2", "--batch_size=2", "--num_workers=0"),
        *("--policy.device=cpu", "--policy.push_to_hub=false", "--trackio.enable=false"),
        *("--policy.optimizer_lr=0.003", "--policy.scheduler_warmup_steps=1"),
    ]
    lerobot_train.main()


def save_in_shards(source, folder):
    """LeRobot's π0.5 cannot load these again, so their actions are recorded from `source`."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("model.safetensors"))
    policy = modeling_pi05.PI05Policy.from_pretrained(source)
    policy._max_shard_size = "400KB"
    policy.save_pretrained(folder)


@torch.no_grad()
def record(folder, dataset, file):
    config = PreTrainedConfig.from_pretrained(folder)
    is_adapter = (folder / "adapter_config.json").exists()
    policy = get_policy_class(config.type).from_pretrained(
        BASE if is_adapter else folder, config=config
    )
    policy = (PeftModel.from_pretrained(policy, folder) if is_adapter else policy).eval()
    before, after = make_pre_post_processors(config, str(folder))
    rows, random = [], torch.Generator().manual_seed(0)
    for frame in (dataset[index] for index in SAMPLED_FRAMES):
        batch = before({key: frame[key] for key in (*CAMERAS, "observation.state", "task")})
        row = {key: (frame[key] * 255).round().byte().permute(1, 2, 0) for key in CAMERAS}
        row |= {"state": frame["observation.state"], "prompt": frame["task"]}
        if config.type == "pi0_fast":  # four steps do not teach it to write a chunk
            with mock.patch.object(policy, "detokenize_actions", lambda tokens, **_: tokens):
                row["generated"] = policy.predict_action_chunk(batch)[0]
        else:
            row["noise"] = torch.randn(config.chunk_size, config.max_action_dim, generator=random)
            chunk = policy.predict_action_chunk(batch, noise=row["noise"][None].clone())
            row["actions"] = after(chunk)[0].float()
        rows.append(row)
    np.savez(file, **{key: [np.asarray(row[key]) for row in rows] for key in rows[0]})


if __name__ == "__main__":
    shrink_the_networks()
    dataset = write_dataset()
    for name, flags in RUNS.items():
        train(name, flags)
        for folder in (FOLDER / name / "checkpoints/last").glob("pretrained_model*"):
            record(folder, dataset, FOLDER / f"{name}.{folder.name}.npz")
    save_in_shards(FOLDER / "pi05_relative/checkpoints/last/pretrained_model", FOLDER / "shards")
