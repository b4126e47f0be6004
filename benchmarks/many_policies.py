"""A full-size π0 base and four fine-tunes in one server on a CPU, beside one of them alone.

It needs 17 GiB of memory, and writes 9 GB for the base and 0.6 GB for each expert on first use.
"""

import argparse
import json
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from pi0_client import PolicyClient
from testkit import full_size
from testkit.fine_tunes import write_adapter
from testkit.server_process import ServerProcess


def write_policies(weights: Path, lora: bool) -> dict[str, dict[str, str]]:
    base = full_size.write_checkpoint("pi0", weights / "pi0")
    policies = {"base": {"checkpoint": str(base)}}
    for number in range(1, 5):
        name = f"{'lora' if lora else 'expert'}{number}"
        policies[name] = {
            "checkpoint": str(write_adapter(weights / name, number, whole_expert=not lora)),
            "base_checkpoint": str(base),
            "tokenizer": str(base / "tokenizer"),
        }
    return policies


def start_server(stack: ExitStack, file: Path, policies: dict) -> ServerProcess:
    file.write_text(json.dumps(policies))
    started = time.perf_counter()
    flags = "--policies", file, "--device", "cpu", "--dtype", "bfloat16"
    server = stack.enter_context(ServerProcess(*flags))
    print(f"{', '.join(policies)}: ready in {time.perf_counter() - started:.0f} s")
    return server


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weights", type=Path, default=Path("build/full_size"))
    parser.add_argument("--lora", action="store_true", help="LeRobot's usual LoRA, not experts")
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    weights = arguments.weights.resolve()
    policies = write_policies(weights, arguments.lora)
    *_, last = policies
    observation = full_size.observation("pi0") | {"seed": 0}
    with ExitStack() as stack:
        together = start_server(stack, weights / "together.json", policies)
        alone = start_server(stack, weights / "alone.json", {last: policies[last]})
        clients = {name: PolicyClient(together.address, policy=name) for name in policies}
        clients["alone"] = PolicyClient(alone.address, policy=last)
        chunks = {name: [] for name in clients}
        for client in clients.values():
            stack.enter_context(client)
        for _ in range(1 + arguments.repeats):  # in turns, so that a drifting machine favours none
            for name, client in clients.items():
                chunks[name].append(client.infer(**observation))
        ms = {n: np.median([c.timings.total_ms for c in each[1:]]) for n, each in chunks.items()}
        for name in clients:
            print(f"{name}: {ms[name]:.0f} ms a chunk, {ms[name] / ms['alone'] - 1:+.1%}")
        print(
            f"peak memory: {together.peak_memory_gib():.2f} GiB for all five, and "
            f"{alone.peak_memory_gib():.2f} GiB for {last} alone"
        )
    if not np.array_equal(chunks[last][-1].actions, chunks["alone"][-1].actions):
        raise SystemExit(f"{last} acts differently among others than alone")
    print(f"{last} gives the same bits among others as alone")


if __name__ == "__main__":
    main()
