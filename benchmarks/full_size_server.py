"""Full-size checkpoints through real servers and clients, and LeRobot on the same input.

It writes 9 GB of random weights for each policy on first use. The servers answer in turns, so that
a machine that drifts favours none. LeRobot runs after they have stopped, to fit in 24 GiB.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
import timeit
from contextlib import ExitStack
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

AGREEMENT = 3e-2  # with LeRobot's actions, in relative L2
THIS_CHECKOUT = Path(__file__).parents[1]


class Measured(NamedTuple):
    actions: np.ndarray
    ms: list[float]  # for each chunk
    peak_gib: float
    details: str

    def __str__(self) -> str:
        return (
            f"{np.median(self.ms):.1f} ms a chunk ({min(self.ms):.1f} to {max(self.ms):.1f}); "
            f"peak memory {self.peak_gib:.2f} GiB\n    {self.details}"
        )


class Contender:
    """A server from `checkout`. The client and the installed packages are always these."""

    def __init__(self, stack: ExitStack, checkout: Path, flags: list) -> None:
        parts = [checkout.resolve() / part for part in ("server", "model", "client", "proto")]
        if not (parts[0] / "pi0_server").is_dir():  # or the installed one would be measured
            sys.exit(f"{checkout} is not a checkout of pi0-serve")
        variables = {"PYTHONPATH": os.pathsep.join(map(str, parts))}
        started = time.perf_counter()
        self.server = stack.enter_context(ServerProcess(*flags, env=variables, echo=True))
        self._ready_seconds = time.perf_counter() - started
        self._client = stack.enter_context(PolicyClient(self.server.address))
        self._chunks, self._ms = [], []

    def ask(self, observation: dict) -> None:
        started = time.perf_counter()
        self._chunks.append(self._client.infer(**observation))
        self._ms.append(1e3 * (time.perf_counter() - started))

    def measured(self) -> Measured:
        """The first chunk is left out, as it is for LeRobot."""
        stages = ", ".join(
            f"{name} {np.median([getattr(c.timings, f'{name}_ms') for c in self._chunks[1:]]):.1f}"
            for name in ("vision", "prefix", "denoise", "total")
        )
        details = (
            f"{self._client.describe().engine}; in the server, {stages}; the first chunk took "
            f"{self._ms[0]:.1f}; ready in {self._ready_seconds:.0f} s"
        )
        peak_gib = self.server.peak_memory_gib()
        return Measured(self._chunks[-1].actions, self._ms[1:], peak_gib, details)


def run_servers(
    folder: Path, observation: dict, arguments: argparse.Namespace
) -> dict[str, Measured]:
    flags = ["--checkpoint", folder, "--device", arguments.device, "--dtype", "bfloat16"]
    flags += arguments.server_flags
    with ExitStack() as stack:
        contenders = {}
        if arguments.int8:  # first, since it frees half of its memory as it starts
            contenders["int8"] = Contender(stack, THIS_CHECKOUT, [*flags, "--int8"])
        contenders["this checkout"] = ours = Contender(stack, THIS_CHECKOUT, flags)
        if arguments.beside:
            contenders[str(arguments.beside)] = Contender(stack, arguments.beside, flags)
        for _ in range(1 + arguments.repeats):
            for contender in contenders.values():
                contender.ask(observation)
        for robots in arguments.robots:
            print(run_load([ours.server.address], robots, 50, 10, prompt=observation["prompt"]))
        return {name: contender.measured() for name, contender in contenders.items()}


def run_lerobot(folder: Path, observation: dict, arguments: argparse.Namespace) -> Measured:
    with tempfile.TemporaryDirectory() as scratch:
        files = [f"{scratch}/input.npz", f"{scratch}/output.npz"]
        others = {key: value for key, value in observation.items() if key != "images"}
        np.savez(files[0], **observation["images"], **others)
        program = [arguments.lerobot_python, Path(__file__).with_name("run_lerobot.py")]
        subprocess.run(
            [*program, folder, *files, str(arguments.repeats), arguments.device],
            env=os.environ | {"HF_HUB_OFFLINE": "1"},
            check=True,
        )
        result = dict(np.load(files[1]))
    ms = list(1e3 * result["seconds"])
    return Measured(result["actions"], ms, float(result["peak_gib"]), "predict_action_chunk alone")


def compare(policy: str, arguments: argparse.Namespace) -> bool:
    """Print each program against the last. Return whether all agree with LeRobot, if it ran."""
    folder = full_size.write_checkpoint(policy, arguments.weights / policy, arguments.device)
    observation = full_size.observation(policy)
    if arguments.lerobot_python or arguments.beside or arguments.int8:
        observation["noise"] = np.random.default_rng(0).standard_normal((50, 32), np.float32)
    results = run_servers(folder, observation, arguments)
    if arguments.lerobot_python:
        results["LeRobot"] = run_lerobot(folder, observation, arguments)
    errors, (last_name, last) = [], list(results.items())[-1]
    for name, result in results.items():
        print(f"{policy}, {name}: {result}", flush=True)
        if name != last_name:
            errors.append(relative_error(result.actions, last.actions))
            ratio = np.median(last.ms) / np.median(result.ms)
            print(
                f"    {ratio:.2f} times as fast as {last_name}; actions {errors[-1]:.1e} apart",
                flush=True,
            )
    return not arguments.lerobot_python or all(error < AGREEMENT for error in errors)


def matmul_gigaflops() -> float:
    """This CPU's rate on the prefix's largest product, in bfloat16 with prepacked weights."""
    x, weight = (torch.randn(rows, 16384).bfloat16() for rows in (768, 2048))
    weight = packed(weight)
    seconds = np.median(timeit.repeat(lambda: linear(x, weight), number=1, repeat=30))
    return 2 * 768 * 2048 * 16384 / seconds / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--policy", choices=["pi0", "pi05"], nargs="+", default=["pi0"])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--robots", type=int, nargs="*", default=[], help="fleets to run at 50 Hz")
    parser.add_argument("--weights", type=Path, default=Path("build/full_size"))
    parser.add_argument("--int8", action="store_true", help="also a server with --int8")
    parser.add_argument("--beside", type=Path, help="also the server of another checkout")
    parser.add_argument("--lerobot-python", help="the Python of an environment with lerobot[pi]")
    parser.add_argument("server_flags", nargs="*", help="for pi0-serve, after --")
    arguments = parser.parse_args()

    if arguments.device == "cpu":
        threads = torch.get_num_threads()
        print(f"matrix products run at {matmul_gigaflops():.0f} GFLOP/s on {threads} threads")
    agreed = [compare(policy, arguments) for policy in arguments.policy]
    if not all(agreed):
        sys.exit(f"some actions are more than {AGREEMENT} from LeRobot's")


if __name__ == "__main__":
    main()
