"""Check and time the GPU path: python -m benchmarks.gpu [PART...]

Each part has a process of its own, so a CUDA fault ends only that part. Every line is saved as it
is printed. It exits with 1 if a part fails, and with 3 if only time ran out. `--device cpu --tiny`
rehearses it without a GPU.
"""

import argparse
import logging
import multiprocessing
import os
import platform
import signal
import subprocess
import sys
import threading
import time
import traceback
from contextlib import suppress
from pathlib import Path

from benchmarks.gpu import CHECKOUT
from benchmarks.gpu.parts import PARTS, Bench


class Report:
    """Only the first process writes it: a part could be killed between the two writes."""

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._path = path

    def add(self, line: str) -> None:
        print(line, flush=True)
        with self._path.open("a") as file:
            print(line, file=file)

    def add_all(self, pipe: int) -> None:
        with open(pipe, errors="replace") as lines:
            for line in lines:
                self.add(line.removesuffix("\n"))


def commit() -> str:
    try:
        command = ["git", "describe", "--always", "--dirty", "--exclude=*"]
        return subprocess.check_output(command, cwd=CHECKOUT, text=True).strip()
    except (OSError, subprocess.CalledProcessError):
        return "unknown"


def in_its_process(part: str, arguments: argparse.Namespace, pipe: int) -> None:
    os.setsid()  # so that the compilers and the server that it starts end with it
    sys.stdout = os.fdopen(pipe, "w", buffering=1)
    logging.basicConfig(stream=sys.stdout, format="%(relativeCreated)7d ms  %(message)s")
    logging.getLogger("pi0_model.engine").setLevel(logging.INFO)
    try:
        bench = Bench(arguments.device, arguments.tiny)
        print(bench.describe())
        PARTS[part](bench)
    except Exception:
        traceback.print_exc(file=sys.stdout)
        sys.exit(1)
    sys.exit(bool(bench.failures))


def run_part(
    part: str, arguments: argparse.Namespace, seconds: float, report: Report
) -> int | None:
    """Its exit status, or None if its time ran out."""
    # Forking saves importing torch again. It is safe because this process never uses CUDA.
    context = multiprocessing.get_context("fork")
    reading, writing = os.pipe()
    process = context.Process(target=in_its_process, args=(part, arguments, writing))
    process.start()
    os.close(writing)
    relay = threading.Thread(target=report.add_all, args=(reading,))
    relay.start()
    try:
        process.join(seconds)
        return process.exitcode
    finally:
        process.kill()
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        relay.join()


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"by default all: {' '.join(PARTS)}")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--tiny", action="store_true", help="time the reference checkpoints")
    parser.add_argument("--minutes", type=float, default=9.5, help="then it says what is left")
    parser.add_argument("--out", type=Path, default=CHECKOUT / "build/gpu.txt", help="appended to")
    parser.add_argument("--commit", help="for a copy of the checkout that has no .git")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - PARTS.keys():
        parser.error(f"there is no part {min(unknown)!r}; choose from {', '.join(PARTS)}")
    return arguments


def main() -> None:
    arguments, started = parse_arguments(), time.monotonic()
    report = Report(arguments.out)
    report.add(
        f"{time.strftime('%Y-%m-%d %H:%M')}, commit {arguments.commit or commit()}, "
        f"{platform.system()} {platform.release()}; imports took {time.process_time():.1f} s of CPU"
    )
    failed, left = [], arguments.parts or list(PARTS)
    while left and (seconds := started + 60 * arguments.minutes - time.monotonic()) > 0:
        report.add(f"\n== {left[0]}, at {time.monotonic() - started:.0f} s")
        if (status := run_part(left[0], arguments, seconds, report)) is None:
            break
        part = left.pop(0)
        if status:
            failed.append(part)
    report.add(f"\nfailed: {' '.join(failed) or 'nothing'}; saved in {arguments.out}")
    if left:
        report.add(f"out of time; go on with: python -m benchmarks.gpu {' '.join(left)}")
    sys.exit(1 if failed else 3 if left else 0)


if __name__ == "__main__":
    main()
