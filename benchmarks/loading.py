"""The time and peak memory to get each full-size format ready to serve, in bfloat16.

It writes up to 22 GB of random weights on first use. Name formats to run only those.
"""

import sys
import time
from pathlib import Path

from testkit import full_size
from testkit.fine_tunes import write_adapter
from testkit.server_process import ServerProcess

WEIGHTS = Path("build/full_size")


def lerobot() -> tuple:
    return "--checkpoint", full_size.write_checkpoint("pi0", WEIGHTS / "pi0")


def peft() -> tuple:
    base, folder = lerobot()[1], write_adapter(WEIGHTS / "peft")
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
