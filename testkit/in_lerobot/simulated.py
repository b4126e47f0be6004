"""Demo episodes as a LeRobot dataset, and batches as `lerobot-eval` makes them."""

import time
from pathlib import Path

import numpy as np
import torch
from lerobot.datasets import LeRobotDataset

from pi0_demo.cameras import SIDE, photograph
from pi0_demo.demonstrations import Script
from pi0_demo.world import HZ, World

NAMES = ("x", "y", "opening")


def write_demo(folder, fault="none", episodes="6"):
    order = [1, 0, 2] if fault in ("reordered", "reordered_with_names") else [0, 1, 2]
    names = [NAMES[i] for i in order] if fault == "reordered_with_names" else list(NAMES)
    scale, every = 100 if fault == "centimetres" else 1, 2 if fault == "half_rate" else 1
    cameras = ("wrist", "top") if fault == "swapped" else ("top", "wrist")
    vector = {"dtype": "float32", "shape": (3,), "names": names}
    image = {"dtype": "image", "shape": (SIDE, SIDE, 3), "names": ["height", "width", "channels"]}
    features = {"observation.state": vector, "action": vector}
    features |= {f"observation.images.{camera}": image for camera in cameras}
    dataset = LeRobotDataset.create("lab/demo", HZ // every, features, Path(folder))
    for seed in range(int(episodes)):
        world, script = World.start([seed]), Script.draw(1, np.random.default_rng(seed))
        while world.running[0]:
            action = script.act(world)
            if world.ticks[0] % every == 0:
                frames = zip(cameras, photograph(world).values(), strict=True)
                dataset.add_frame(
                    {f"observation.images.{camera}": frame[0] for camera, frame in frames}
                    | {"observation.state": scale * world.state[0, order]}
                    | {"action": scale * action[0, order].astype(np.float32)}
                    | {"task": world.prompt(0)}
                )
            world.step(action)
        dataset.save_episode()
    dataset.finalize()


def time_chunks(address, environments, seconds):
    """Chunks a second, from the plug-in's policy, with three 224 px cameras."""
    from lerobot_policy_pi0serve.modeling_pi0serve import Pi0ServeConfig, Pi0ServePolicy

    policy, count = Pi0ServePolicy(Pi0ServeConfig(address=address)), int(environments)
    batch = {c.key: torch.rand(count, 3, 224, 224) for c in policy.config.description.cameras}
    batch |= {"observation.state": torch.zeros(count, 14), "task": ["go"] * count}
    policy.predict_action_chunk(batch)
    started, chunks = time.perf_counter(), 0
    while time.perf_counter() - started < float(seconds):
        chunks += len(policy.predict_action_chunk(batch))
    return chunks / (time.perf_counter() - started)
