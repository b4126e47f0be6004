"""LeRobot's side of `full_size_server`. It runs in LeRobot's own environment.

python run_lerobot.py CHECKPOINT INPUT.npz OUTPUT.npz REPEATS DEVICE
"""

import resource
import sys
import time

import numpy as np
import torch
from lerobot.configs.policies import PreTrainedConfig
from lerobot.policies.factory import get_policy_class, make_pre_post_processors
from transformers.initialization import no_init_weights

folder, input_file, output_file, repeats, device = sys.argv[1:]
given = dict(np.load(input_file))

config = PreTrainedConfig.from_pretrained(folder)
config.device = device
with no_init_weights():  # it spends minutes on random weights that the file then replaces
    policy = get_policy_class(config.type).from_pretrained(folder, config=config)
before, after = make_pre_post_processors(
    config,
    folder,
    preprocessor_overrides={
        "tokenizer_processor": {"tokenizer_name": f"{folder}/tokenizer"},
        "device_processor": {"device": device},
    },
)

noise = torch.tensor(given.pop("noise"), device=device)[None]
observation = {
    "task": str(given.pop("prompt")),
    "observation.state": torch.tensor(given.pop("state")),
}
observation |= {key: torch.tensor(frame).permute(2, 0, 1) / 255 for key, frame in given.items()}
batch, seconds = before(observation), []
for _ in range(1 + int(repeats)):
    started = time.perf_counter()
    actions = policy.predict_action_chunk(batch, noise=noise.clone()).cpu()
    seconds.append(time.perf_counter() - started)
np.savez(
    output_file,
    actions=after(actions)[0].numpy(),
    seconds=seconds[1:],
    peak_gib=resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20,
)
