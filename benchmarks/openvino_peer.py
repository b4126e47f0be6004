"""The prefix's MLP in OpenVINO, beside ours: the same weights and rows, on one thread, in turns.

python -m benchmarks.openvino_peer .venv-openvino/bin/python
"""

import argparse
import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch

from pi0_model.network.ops import PLAIN
from testkit.mlp import backend_mlp
from testkit.reference import relative_error

ROWS, WIDTH, MLP_WIDTH, ROUNDS = 788, 2048, 16384, 7
OURS = ("onednn", "int8", "int8-fused")
THEIRS = ("bfloat16", "int8, dynamic", "int8, calibrated")


def time_ours(mlp, normed):
    started = time.process_time()
    output = mlp(normed)
    return time.process_time() - started, output.numpy()


def time_theirs(peer, way, folder):
    print(way, file=peer.stdin, flush=True)
    return float(peer.stdout.readline()), np.load(f"{folder}/output.npy")


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="of an environment with openvino")
    python = parser.parse_args().python
    torch.set_num_threads(1)
    torch.manual_seed(0)
    normed = torch.randn(ROWS, WIDTH)
    gate_up = torch.randn(2 * MLP_WIDTH, WIDTH) / WIDTH**0.5
    down = torch.randn(WIDTH, MLP_WIDTH) / MLP_WIDTH**0.5
    expected = (PLAIN.gated_mlp(normed, gate_up) @ down.T).numpy()
    with tempfile.TemporaryDirectory() as folder:
        gate, up = gate_up.chunk(2)
        np.savez(f"{folder}/input.npz", normed=normed, gate=gate, up=up, down=down)
        command = [python, Path(__file__).with_name("run_openvino.py"), folder]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(command, text=True, **pipes) as peer:
            ways = {
                f"ours, {name}": partial(time_ours, backend_mlp(name, gate_up, down), normed)
                for name in OURS
            } | {f"OpenVINO, {way}": partial(time_theirs, peer, way, folder) for way in THEIRS}
            rounds = [{name: run() for name, run in ways.items()} for _ in range(ROUNDS)]
    for name in ways:
        ms, output = 1e3 * min(results[name][0] for results in rounds), rounds[-1][name][1]
        print(
            f"{name:<28} {ms:4.0f} ms of CPU; {relative_error(output, expected):.1e} from float32"
        )


if __name__ == "__main__":
    main()
