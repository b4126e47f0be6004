"""Serve the built-in policy, and let simulated robots fetch pucks with it over gRPC."""

import argparse
import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from pi0_client import PolicyError
from pi0_client.commands import flags
from pi0_demo.film import write_gif
from pi0_demo.fleet import Fleet
from pi0_demo.world import FIRST_TRAINING_SEED

_LIMITS = {
    "robots": (1, 64),
    "episodes": (1, 10_000),
    "seed": (0, FIRST_TRAINING_SEED // 10_000 - 1),
}
# A model this small takes only twice as long for eight robots as for one.
_SERVER_FLAGS = "--checkpoint demo --device cpu --max-batch 8 --port 0 --metrics-port 0"

progress = partial(print, file=sys.stderr, flush=True)


def main() -> None:
    arguments = _parse()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the server is stopped too
    first = arguments.seed * _LIMITS["episodes"][1]
    fleet = Fleet(arguments.robots, range(first, first + arguments.episodes), progress)
    try:
        with _server() as address:
            report = fleet.run(address)
    except PolicyError as error:
        sys.exit(f"pi0-demo: error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
    try:
        write_gif(arguments.gif.expanduser(), fleet.films)
        report["gif"] = str(arguments.gif)
    except OSError as error:
        progress(f"pi0-demo: cannot write {arguments.gif}: {error.strerror} (see --gif)")
        report["gif"] = None
    print(json.dumps(report) if arguments.json else _summary(report))


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="pi0-demo", description=__doc__)
    flags.add_version(parser)
    parser.add_argument("--robots", type=int, default=6, help="default: %(default)s")
    parser.add_argument("--episodes", type=int, default=24, help="in all; default: %(default)s")
    parser.add_argument("--seed", type=int, default=0, help="chooses the episodes")
    parser.add_argument("--gif", type=Path, default="pi0-demo.gif", help="default: %(default)s")
    parser.add_argument("--json", action="store_true", help="print the report as one object")
    arguments = parser.parse_args()
    for name, (least, most) in _LIMITS.items():
        if not least <= getattr(arguments, name) <= most:
            parser.error(f"--{name} must be from {least} to {most}")
    return arguments


@contextlib.contextmanager
def _server() -> Iterator[str]:
    """A real server process on loopback."""
    progress(f"starting pi0-serve {_SERVER_FLAGS}")
    environment = {name: v for name, v in os.environ.items() if not name.upper().startswith("PI0_")}
    process = subprocess.Popen(
        [sys.executable, "-m", "pi0_server", *_SERVER_FLAGS.split()],
        env=environment,
        cwd=Path(__file__).parent,  # where no folder is named demo
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    log = (_echo(line) for line in process.stdout or ())
    try:
        ready = next(filter(None, (re.search(r"ready on (\S+)", line) for line in log)), None)
        if ready is None:
            raise PolicyError("the server did not start")
        threading.Thread(target=list, args=[log], daemon=True).start()
        yield ready[1]
    finally:
        process.kill()
        process.wait()


def _echo(line: str) -> str:
    if " INFO a robot " not in line:
        progress(f"server: {line.rstrip()}")
    return line


def _summary(report: dict[str, Any]) -> str:
    latency = report["latency_ms"]
    return (
        f"\nsuccess   {report['success_rate']:.0%} of {report['episodes']} episodes\n"
        f"robots    {report['admitted']} of {report['robots']} took part\n"
        f"latency   {latency['p50']:.0f} ms a chunk, and {latency['p99']:.0f} ms at p99\n"
        f"starved   {report['starved_ticks']} of {report['ticks']} ticks\n"
        f"film      {report['gif'] or 'not written'}"
    )


if __name__ == "__main__":
    main()
