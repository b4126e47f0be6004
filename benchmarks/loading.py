"""The time and peak memory to get each full-size format ready to serve, in bfloat16.

It writes up to 22 GB of random weights on first use. Name formats to run only those.
"""

import json
import re
import shutil
import sys
import time
from pathlib import Path

import torch
from safetensors.torch import save_file

from testkit import full_size, reference
from testkit.server_process import ServerProcess

WEIGHTS = Path("build/full_size")


def lerobot() -> tuple:
    return "--checkpoint", full_size.write_checkpoint("pi0", WEIGHTS / "pi0")


def peft() -> tuple:
    """The reference adapter's targets, at rank 16."""
    base, folder = lerobot()[1], WEIGHTS / "peft"
    shutil.copytree(reference.checkpoint("lerobot_pi0_lora"), folder, dirs_exist_ok=True)
    targets = json.loads((folder / "adapter_config.json").read_bytes())["target_modules"]
    factors = {}
    for tensor in full_size.stored_tensors("pi0"):
        if re.fullmatch(rf"{targets}\.weight", tensor.name):
            module, (rows, columns) = f"base_model.model.{tensor.name[:-7]}", tensor.shape
            factors[f"{module}.lora_A.weight"] = torch.randn(16, columns) / 100
            factors[f"{module}.lora_B.weight"] = torch.randn(rows, 16) / 100
    save_file(factors, folder / "adapter_model.safetensors")
    return "--checkpoint", folder, "--base-checkpoint", base, "--tokenizer", base / "tokenizer"


def orbax() -> tuple:
    return "--checkpoint", full_size.write_orbax(WEIGHTS / "orbax"), "--config", "pi05_droid"


if __name__ == "__main__":
    formats = {write.__name__: write for write in (lerobot, peft, orbax)}
    for name in sys.argv[1:] or formats:
        flags, started = formats[name](), time.perf_counter()
        with ServerProcess(*flags, "--dtype", "bfloat16") as server:
            loaded = server.wait_for(r"weights loaded in (\S+) s")[1]
            print(
                f"{name}: weights loaded in {loaded} s; ready in "
                f"{time.perf_counter() - started:.0f} s; peak {server.peak_memory_gib():.2f} GiB"
            )
