"""Check a server against a LeRobot dataset, before an arm moves.

The exit code is 0 if it passed, 1 if it failed, and 2 if it could not be checked.
"""

import argparse
import contextlib
import json
import sys
from functools import partial
from pathlib import Path

from lerobot_policy_pi0serve.check.examination import Examination, Settings, compare, examine
from lerobot_policy_pi0serve.check.recording import read_recording
from lerobot_policy_pi0serve.check.report import Report
from pi0_client import Credentials, PolicyClient, PolicyError
from pi0_client.commands import flags


def main() -> int:
    parser = _parser()
    arguments = parser.parse_args()
    try:
        report = _check(arguments, flags.read_credentials(parser, arguments))
        print(report.text())
        arguments.page.write_text(report.page(), "utf-8")
    except (PolicyError, OSError, ValueError) as error:
        print(f"pi0-check: {error}", file=sys.stderr)
        return 2
    print(f"The plots and images are in {arguments.page}")
    return 0 if report.passed else 1


def _check(arguments: argparse.Namespace, credentials: Credentials) -> Report:
    settings = Settings(
        arguments.samples, arguments.by_name, arguments.prompt,
        arguments.rename_map, arguments.absent_cameras,
    )  # fmt: skip
    targets = [(arguments.address, arguments.policy)]
    if arguments.second_address or arguments.second_policy:
        address = arguments.second_address or arguments.address
        targets.append((address, arguments.second_policy or arguments.policy))
    with contextlib.ExitStack() as stack:
        connect = partial(PolicyClient, credentials=credentials, timeout=arguments.timeout)
        clients = [
            (f"{address}/{policy}" if policy else address, connect(address, policy=policy))
            for address, policy in targets
        ]
        horizon = max(stack.enter_context(client).describe().horizon for _, client in clients)
        recording = read_recording(arguments.dataset, arguments.episodes, arguments.frames, horizon)
        found: list[Examination] = [examine(*each, recording, settings) for each in clients]
    return Report(recording, found, compare(*found) if len(found) == 2 else None)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="pi0-check", description=__doc__)
    add = parser.add_argument
    add("address", metavar="ADDRESS")
    add("second_address", metavar="SECOND_ADDRESS", nargs="?", help="to compare with the first")
    add("--dataset", required=True, metavar="FOLDER|HUB_ID")
    flags.add_version(parser)
    flags.add_policy(parser)
    add("--second-policy", type=flags.policy_name, metavar="NAME", help="to compare with the first")
    add("--page", type=Path, default="pi0-check.html", help="default: %(default)s")
    add("--episodes", type=_count, default=8, help="to read (default: %(default)s)")
    add("--frames", type=_count, default=48, help="to send (default: %(default)s)")
    add("--samples", type=_count, default=4, help="chunks for each frame (default: %(default)s)")
    add("--prompt", help="in place of the dataset's tasks")
    add("--by-name", action="store_true", help="the robot's program sends its joints by name")
    add("--rename-map", type=_rename_map, default={}, metavar="JSON", help="as in LeRobot")
    add("--absent-cameras", nargs="+", default=(), metavar="NAME", help="that the robot never has")
    add("--timeout", type=float, default=60, help="seconds for each chunk (default: %(default)s)")
    flags.add_credentials(parser)
    return parser


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)


def _rename_map(text: str) -> dict[str, str]:
    with contextlib.suppress(ValueError):
        names = json.loads(text)
        if isinstance(names, dict) and all(isinstance(name, str) for name in names.values()):
            return names
    raise argparse.ArgumentTypeError("give a JSON object from the dataset's keys to new ones")
