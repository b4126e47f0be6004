"""`pi0-load`: drive real Controllers against a server, and report how they fared."""

import argparse
import json
import logging
import math
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pi0_client import Chunk, Controller, Credentials, Description, PolicyError
from pi0_client.commands import flags
from pi0_client.commands.relay import Faults, Relay
from pi0_client.control.positions import position_joints
from pi0_client.credentials import ANONYMOUS
from pi0_client.errors import PolicyTimeout, ServerUnavailable
from pi0_client.link.agreement import describe_replicas
from pi0_client.link.channel import read_addresses

STARVATION_LIMIT = 0.001
_RAMP_TICKS = 25  # over which robots start, since a real fleet does not ask in unison


@dataclass(frozen=True)
class Report:
    robots: int
    admitted: int  # those that got a chunk
    refused: int  # those that found every replica full, and never did
    achieved_hz: float  # well under --hz means that this machine is the bottleneck
    chunks: int
    chunks_per_second: float
    latency_ms: dict[str, float]
    ticks: int  # since each robot's first action
    starved_ticks: int
    starved_fraction: float
    moves: int
    compressing: int = 0  # robots that were sending JPEG at the end

    @property
    def holds(self) -> bool:
        return self.admitted == self.robots and self.starved_fraction < STARVATION_LIMIT

    def __str__(self) -> str:
        latency = ", ".join(f"{name} {ms:.1f}" for name, ms in self.latency_ms.items()) or "none"
        return (
            f"{self.robots} robots at {self.achieved_hz:.1f} Hz: {self.admitted} admitted, "
            f"{self.refused} refused; {self.chunks_per_second:.1f} chunks/s; latency ms {latency}; "
            f"{self.starved_ticks} of {self.ticks} ticks starved ({self.starved_fraction:.3%}); "
            f"{self.moves} moves; {self.compressing} sent JPEG"
        )


class _Arm:
    """It goes where it is told, within the training data. If it stood still, a chunk that starts
    from its state would look like a jump."""

    def __init__(self, description: Description) -> None:
        commanded, sensed = position_joints(description)
        self._commanded, self._sensed = np.array(commanded, int), np.array(sensed, int)
        ranges = np.array(description.state_ranges or np.zeros((2, description.state_dim)), "f4")
        self._low, self._high = ranges[:, sensed]
        self.state = ranges.mean(axis=0)

    def follow(self, action: NDArray[np.float32] | None) -> None:
        if action is not None:  # `clip` would cost as much as the step itself
            wanted = action[self._commanded]
            self.state[self._sensed] = np.minimum(np.maximum(wanted, self._low), self._high)


def run_load(
    addresses: Sequence[str],
    robots: int,
    hz: float,
    seconds: float,
    *,
    frame: tuple[int, int] | None = None,
    policy: str | None = None,
    credentials: Credentials = ANONYMOUS,
    prompt: str = "pick up the cube",
    each_tick: Callable[[float], None] = lambda elapsed: None,
    **options: Any,
) -> Report:
    """`options` go to each Controller. One thread ticks them all, and starts them in turn."""
    _, description = describe_replicas(addresses, policy, credentials, timeout=10)
    options |= {"policy": policy, "credentials": credentials}
    pixels = made_up_frame(*(frame or (description.image_size,) * 2))
    images = {c.key: pixels for c in description.cameras if c.use in ("required", "optional")}
    arms = [_Arm(description) for _ in range(robots)]
    latencies: list[float] = []

    def record(chunk: Chunk, seconds: float) -> None:
        latencies.append(seconds)

    with ExitStack() as stack:
        fleet = []
        for number in range(robots):  # joined before the clock starts, one by one like real robots
            options["name"] = f"pi0-load-{number + 1}"
            fleet.append(Controller(addresses, hz, on_chunk=record, **options))
            stack.enter_context(robot := fleet[-1])
            while not (robot.description or robot.statistics.problem):
                time.sleep(0.001)
            with suppress(ServerUnavailable, PolicyTimeout):  # any other refusal ends the run
                robot.wait(0)
        started = next_tick = time.monotonic()
        rounds = 0
        while (elapsed := time.monotonic() - started) < seconds:
            each_tick(elapsed)
            for robot, arm in zip(fleet[: 1 + robots * rounds // _RAMP_TICKS], arms, strict=False):
                arm.follow(robot.step(images, arm.state, prompt))
            rounds += 1
            # Ticks that were missed are not made up: a burst of them would empty the buffers.
            next_tick = max(next_tick + 1 / hz, time.monotonic())
            time.sleep(max(next_tick - time.monotonic(), 0))
        counts = [robot.statistics for robot in fleet]
    starved = sum(c.starved_ticks for c in counts)
    ticks = starved + sum(c.ticks - c.idle_ticks for c in counts)
    levels = {"p50": 50, "p90": 90, "p99": 99, "max": 100} if latencies else {}
    return Report(
        robots=robots,
        admitted=sum(c.chunks > 0 for c in counts),
        refused=sum(c.refused_joins > 0 and not c.chunks for c in counts),
        achieved_hz=rounds / elapsed,
        chunks=len(latencies),
        chunks_per_second=len(latencies) / elapsed,
        latency_ms={name: 1e3 * float(np.percentile(latencies, q)) for name, q in levels.items()},
        ticks=ticks,
        starved_ticks=starved,
        starved_fraction=starved / max(ticks, 1),
        moves=sum(c.moves for c in counts),
        compressing=sum(c.jpeg_quality is not None for c in counts),
    )


def most_robots(
    trial: Callable[[int], Report], start: int, limit: int = 1024
) -> tuple[int, Report]:
    """The largest fleet that holds, and its report; or 0, and the report of a lone robot."""
    reports: dict[int, Report] = {}
    holds, fails, robots = 0, limit + 1, min(start, limit)
    while fails - holds > 1:
        reports[robots] = trial(robots)
        holds, fails = (robots, fails) if reports[robots].holds else (holds, robots)
        robots = min(2 * holds, limit) if fails > limit else (holds + fails) // 2
    return holds, reports[max(holds, 1)]


def made_up_frame(height: int, width: int) -> NDArray[np.uint8]:
    """Blocks of colour with grain, which compress about as well as a photograph."""
    random = np.random.default_rng(0)
    blocks = random.integers(0, 230, (12, 12, 3), np.uint8)
    frame = blocks[np.arange(height) * 12 // height][:, np.arange(width) * 12 // width]
    return np.asarray(frame + random.integers(0, 16, (height, width, 1), np.uint8))


def _milliseconds(text: str) -> tuple[float, float]:
    least, most = (float(part) / 1e3 for part in text.split("-"))
    if not 0 <= least <= most < math.inf:
        raise ValueError(text)
    return least, most


def _frame_size(text: str) -> tuple[int, int]:
    height, width = map(int, text.lower().split("x"))
    return height, width


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="pi0-load",
        description="Drive real Controllers against a server, and report how they fared.",
    )
    parser.add_argument("addresses", nargs="+", metavar="ADDRESS", help="host:port of each replica")
    flags.add_version(parser)
    flags.add_policy(parser)
    parser.add_argument("--robots", type=int, default=1, help="default: %(default)s")
    parser.add_argument("--hz", type=float, default=50, help="of each robot (default: %(default)s)")
    parser.add_argument(
        "--seconds", type=float, default=10, help="of each run (default: %(default)s)"
    )
    parser.add_argument(
        "--replan-after", type=int, metavar="STEPS", help="between a robot's requests"
    )
    parser.add_argument(
        "--frame", type=_frame_size, metavar="HEIGHTxWIDTH", help="default: the model's"
    )
    parser.add_argument("--prompt", default="pick up the cube", help="default: %(default)s")
    parser.add_argument("--search", action="store_true", help="for the most robots that it holds")
    parser.add_argument("--json", action="store_true", help="print one object, and nothing else")
    link = parser.add_argument_group("a poor link that all robots share, as in docs/networks.md")
    span: dict[str, Any] = {"type": _milliseconds, "metavar": "LEAST-MOST"}
    link.add_argument("--jitter-ms", default="0-0", help="added each way", **span)
    link.add_argument("--late-share", type=float, default=0, help="of requests, from 0 to 1")
    link.add_argument("--late-ms", default="300-1000", help="how late those are", **span)
    link.add_argument("--megabits", type=float, help="a second, each way")
    flags.add_credentials(parser)
    arguments = parser.parse_args()
    credentials = flags.read_credentials(parser, arguments)
    for name in ("robots", "hz", "seconds", "replan_after", "megabits"):
        if (value := getattr(arguments, name)) is not None and not 0 < value < math.inf:
            parser.error(f"--{name.replace('_', '-')} must be positive")
    if not 0 <= arguments.late_share <= 1:
        parser.error("--late-share must be from 0 to 1")
    try:
        addresses = read_addresses(arguments.addresses)
    except ValueError as error:
        parser.error(str(error))
    faults = Faults(
        arguments.jitter_ms, arguments.late_share, arguments.late_ms, arguments.megabits
    )
    if any(faults.jitter) or faults.late_share or faults.megabits:
        if credentials.uses_tls and not credentials.server_name:
            parser.error(
                "a poor link is a relay on loopback, so TLS through it needs --server-name"
            )
        addresses = Relay(addresses, faults).addresses
    logging.getLogger("pi0_client").setLevel(logging.ERROR)  # refusals are counted instead

    def trial(robots: int) -> Report:
        report = run_load(
            addresses, robots, arguments.hz, arguments.seconds,
            frame=arguments.frame, prompt=arguments.prompt, replan_after=arguments.replan_after,
            policy=arguments.policy, credentials=credentials, allow_other_hz=True,
        )  # fmt: skip
        print(report, file=sys.stderr if arguments.json else sys.stdout, flush=True)
        return report

    try:
        if arguments.search:
            most, report = most_robots(trial, arguments.robots)
            result = asdict(report) | {"most_robots": most}
            summary = f"it holds {most} robots with under {STARVATION_LIMIT:.1%} of ticks starved"
        else:
            result, summary = asdict(trial(arguments.robots)), None
    except PolicyError as error:
        sys.exit(f"pi0-load: error: {error}")
    if arguments.json or summary:
        print(json.dumps(result) if arguments.json else summary)


if __name__ == "__main__":
    main()
