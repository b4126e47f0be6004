"""A full-size checkpoint through a real server and client, and LeRobot on the same input.

It writes 9 GB of random weights on first use. The programs run one after the other, to fit in
24 GiB. `--beside CHECKOUT` also measures the server of another checkout, in turns with this one.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from pi0_client import PolicyClient
from pi0_client.commands.load import run_load
from pi0_model.backends.onednn import linear, packed
from testkit import full_size
from testkit.reference import relative_error
from testkit.server_process import ServerProcess

AGREEMENT = 3e-2
THIS_CHECKOUT = Path(__file__).parents[1]


class Measured(NamedTuple):
    actions: np.ndarray
    ms: float  # for a chunk
    peak_gib: float


def run_ours(
    checkout: Path, folder: Path, observation: dict, arguments: argparse.Namespace
) -> Measured:
    """The server comes from `checkout`. The client and the installed packages are always these."""
    packages = [str(checkout.resolve() / part) for part in ("server", "model", "client", "proto")]
    if not Path(packages[0], "pi0_server").is_dir():  # or the installed one would be measured
        sys.exit(f"{checkout} is not a checkout of pi0-serve")
    variables = {"PYTHONPATH": os.pathsep.join(packages)}
    flags = ["--checkpoint", folder, "--device", arguments.device, "--dtype", "bfloat16"]
    started = time.perf_counter()
    with (
        ServerProcess(*flags, *arguments.server_flags, env=variables, echo=True) as server,
        PolicyClient(server.address) as client,
    ):
        ready_seconds, rows = time.perf_counter() - started, []
        for _ in range(1 + arguments.repeats):
            started = time.perf_counter()
            chunk = client.infer(**observation)
            elapsed, timings = 1e3 * (time.perf_counter() - started), chunk.timings
            rows.append(
                (
                    elapsed,
                    timings.vision_ms,
                    timings.prefix_ms,
                    timings.denoise_ms,
                    timings.total_ms,
                )
            )
        total, vision, prefix, denoise, in_server = np.median(rows[1:], axis=0)
        loaded = server.wait_for(r"weights loaded in (\S+) s")[1]
        peak_gib = server.peak_memory_gib()
        print(
            f"{checkout} ({client.describe().engine}): {total:.1f} ms a chunk through the client "
            f"({in_server:.1f} in the server: vision {vision:.1f}, prefix {prefix:.1f}, "
            f"denoise {denoise:.1f}; the first took "
            f"{rows[0][0]:.1f}); weights loaded in {loaded} s; ready in {ready_seconds:.0f} s; "
            f"peak memory {peak_gib:.2f} GiB"
        )
        for robots in arguments.robots:
            print(run_load([server.address], robots, 50, 10, prompt=observation["prompt"]))
    return Measured(chunk.actions, total, peak_gib)


def compare_checkouts(folder: Path, observation: dict, arguments: argparse.Namespace) -> Measured:
    """In the order A B B A, so that a machine that drifts favours neither. Returns this one's."""
    order = THIS_CHECKOUT, arguments.beside, arguments.beside, THIS_CHECKOUT
    runs = [run_ours(checkout, folder, observation, arguments) for checkout in order]
    ours, other = (
        Measured(a.actions, (a.ms + b.ms) / 2, max(a.peak_gib, b.peak_gib))
        for a, b in (runs[::3], runs[1:3])
    )
    print(
        f"this checkout: {ours.ms:.1f} ms and {ours.peak_gib:.2f} GiB; {arguments.beside}: "
        f"{other.ms:.1f} ms and {other.peak_gib:.2f} GiB; {other.ms / ours.ms:.3f} times as fast; "
        f"actions {relative_error(ours.actions, other.actions):.1e} apart"
    )
    return ours


def run_lerobot(
    folder: Path, observation: dict, arguments: argparse.Namespace
) -> tuple[np.ndarray, float]:
    with tempfile.TemporaryDirectory() as scratch:
        files = [f"{scratch}/input.npz", f"{scratch}/output.npz"]
        np.savez(
            files[0],
            **observation["images"],
            **{k: v for k, v in observation.items() if k != "images"},
        )
        script = Path(__file__).with_name("run_lerobot.py")
        subprocess.run(
            [
                arguments.lerobot_python,
                script,
                folder,
                *files,
                str(arguments.repeats),
                arguments.device,
            ],
            env=os.environ | {"HF_HUB_OFFLINE": "1"},
            check=True,
        )
        result = dict(np.load(files[1]))
    total = 1e3 * np.median(result["seconds"])
    print(
        f"LeRobot: {total:.1f} ms a chunk in predict_action_chunk alone; loaded in "
        f"{result['load_seconds']:.0f} s; peak memory {result['peak_gib']:.2f} GiB"
    )
    return result["actions"], total


def matmul_gigaflops() -> float:
    """This CPU's rate on the prefix's largest product, in bfloat16 with prepacked weights."""
    x, weight = (torch.randn(rows, 16384).bfloat16() for rows in (768, 2048))
    weight = packed(weight)
    seconds = np.median(timeit.repeat(lambda: linear(x, weight), number=1, repeat=30))
    return 2 * 768 * 2048 * 16384 / seconds / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--policy", choices=["pi0", "pi05"], default="pi0")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--robots", type=int, nargs="*", default=[], help="fleets to run at 50 Hz")
    parser.add_argument("--weights", type=Path, default=Path("build/full_size"))
    parser.add_argument("--beside", type=Path, help="another checkout of pi0-serve")
    parser.add_argument("--lerobot-python", help="the Python of an environment with lerobot[pi]")
    parser.add_argument("server_flags", nargs="*", help="for pi0-serve, after --")
    arguments = parser.parse_args()

    folder = arguments.weights / arguments.policy
    full_size.write_checkpoint(arguments.policy, folder, arguments.device)
    observation = full_size.observation(arguments.policy)
    if arguments.lerobot_python or arguments.beside:
        observation["noise"] = np.random.default_rng(0).standard_normal((50, 32), np.float32)
    if arguments.device == "cpu":
        print(f"matrix products run at {matmul_gigaflops():.0f} GFLOP/s")
    if arguments.beside:
        ours, our_ms, _ = compare_checkouts(folder, observation, arguments)
    else:
        ours, our_ms, _ = run_ours(THIS_CHECKOUT, folder, observation, arguments)
    if arguments.lerobot_python:
        theirs, their_ms = run_lerobot(folder, observation, arguments)
        error = relative_error(ours, theirs)
        print(f"{their_ms / our_ms:.2f} times as fast; actions {error:.1e} apart, of {AGREEMENT}")
        sys.exit(not error < AGREEMENT)


if __name__ == "__main__":
    main()
