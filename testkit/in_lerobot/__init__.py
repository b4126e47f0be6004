"""Programs for LeRobot's own environment, and `run`, which starts them from outside it."""

import json
import os
import subprocess
from pathlib import Path


def run(python, folder, commands, timeout=900):
    """Each command is a list of words; see __main__.py. Return what each printed and returned."""
    folder.mkdir(exist_ok=True)
    (folder / "commands.json").write_text(json.dumps(commands, default=str))
    offline = {"HF_HOME": str(folder / "huggingface"), "HF_HUB_OFFLINE": "1"}
    result = subprocess.run(
        [python, "-m", __name__, folder],
        cwd=Path(__file__).parents[2],
        env={"MUJOCO_GL": "egl", "OMP_NUM_THREADS": "1"} | os.environ | offline,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=timeout,
    )
    assert result.returncode == 0, result.stdout[-5000:]
    return json.loads((folder / "results.json").read_text())


def rollout_of_the_demo(address, dataset, episodes, fps, *flags):
    return [
        *("lerobot-rollout", "--policy.type=pi0serve", f"--policy.address={address}"),
        *("--robot.type=backwards_demo", f"--fps={fps}", "--task=fetch the red puck"),
        *("--strategy.type=episodic", "--strategy.reset_to_initial_position=false"),
        *("--dataset.repo_id=lab/rollout_demo", f"--dataset.root={dataset}"),
        *(f"--dataset.fps={fps}", f"--dataset.num_episodes={episodes}", "--dataset.video=false"),
        *("--dataset.reset_time_s=0", "--dataset.push_to_hub=false", "--play_sounds=false"),
        *("--return_to_initial_position=false", *flags),
    ]
