"""`pi0-ctl`: see a fleet's robots, hold them, and replay what they recorded."""

import argparse
import json
import math
import re
import sys
from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict
from datetime import datetime, time
from pathlib import Path

from pi0_client.commands import flags
from pi0_client.commands.fleet import Fleet, Robot, Survey
from pi0_client.commands.terminal import plain, print_table
from pi0_client.credentials import Credentials
from pi0_client.errors import PolicyError
from pi0_client.link.channel import read_addresses

_HEADING = (
    "ROBOT",
    "POLICY",
    "CHECKPOINT",
    "REPLICA",
    "STATE",
    "LAST HEARD",
    "ROUND TRIP",
    "STARVED",
)


def main(words: Sequence[str] | None = None) -> int:
    parser = _parser()
    arguments = parser.parse_args(words)
    if not 0 < arguments.timeout < math.inf:
        parser.error("--timeout must be positive")
    try:
        problems = arguments.run(arguments, flags.read_credentials(parser, arguments))
    except (PolicyError, ValueError, OSError) as error:
        problems = [str(error)]
    for problem in problems:
        print(f"pi0-ctl: error: {plain(problem)}", file=sys.stderr)
    return 1 if problems else 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="pi0-ctl",
        description="See a fleet's robots, hold them, and replay what they recorded.",
    )
    flags.add_version(parser)
    commands = parser.add_subparsers(dest="command", required=True)

    def add(name: str, summary: str, timeout: float) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, description=summary)
        command.add_argument("--json", action="store_true", help="print one object")
        command.add_argument(
            "--timeout", type=float, default=timeout, help=f"seconds for each answer ({timeout:g})"
        )
        flags.add_credentials(command)
        return command

    robots = add("robots", "List the robots.", 3)
    hold = add("hold", "Stop robots until they are resumed. This is no emergency stop.", 3)
    resume = add("resume", "Let held robots move again.", 3)
    for command in (robots, hold, resume):
        command.add_argument(
            "addresses", nargs="+", metavar="ADDRESS", help="host:port of each replica"
        )
    for command in (hold, resume):
        target = command.add_mutually_exclusive_group(required=True)
        target.add_argument(
            "--all", action="store_true", help="every robot, also those that join later"
        )
        target.add_argument("--robot", metavar="NAME", action=_Once, help="those of this name")
    hold.add_argument("--reason", default="", help="what the robots and the log will say")
    robots.set_defaults(run=_list_robots)
    hold.set_defaults(run=_give_order)
    resume.set_defaults(run=_give_order, reason="")

    replay = add("replay", "Send a recording to a server, and report the differences.", 60)
    replay.add_argument("address", metavar="ADDRESS", help="host:port of one replica")
    replay.add_argument("recording", metavar="RECORDING", type=Path, help="a file or a folder")
    replay.add_argument("--robot", metavar="NAME", action=_Once, help="only this one's part")
    flags.add_policy(replay, "to answer in place of the recording's")
    for flag, name in (("--from", "start"), ("--to", "end")):
        replay.add_argument(
            flag, dest=name, metavar="TIME", type=_moment, help="14:32, or 2027-01-04T14:32:10"
        )
    replay.add_argument("--draw", metavar="FILE", type=Path, help="a .png, .svg or .pdf to write")
    replay.set_defaults(run=_replay)
    return parser


def _moment(text: str) -> datetime | time:
    text = re.sub(r"^(\d:)", r"0\1", text.strip()).replace("Z", "+00:00")  # for Python 3.10
    try:
        return time.fromisoformat(text) if text[2:3] == ":" else datetime.fromisoformat(text)
    except ValueError:
        raise argparse.ArgumentTypeError("expected 14:32, or 2027-01-04T14:32:10") from None


class _Once(argparse.Action):
    """argparse would keep only the last name, and the first robot would go on moving."""

    def __call__(
        self, parser: argparse.ArgumentParser, given: argparse.Namespace, value: object, *_: object
    ) -> None:  # fmt: skip
        if getattr(given, self.dest) is not None:
            parser.error(f"give --{self.dest} once; run the command again for another")
        setattr(given, self.dest, value)


def _open_fleet(arguments: argparse.Namespace, credentials: Credentials) -> "closing[Fleet]":
    return closing(Fleet(read_addresses(arguments.addresses), credentials, arguments.timeout))


def _list_robots(arguments: argparse.Namespace, credentials: Credentials) -> list[str]:
    with _open_fleet(arguments, credentials) as fleet:
        survey = fleet.survey()
    if arguments.json:
        _print_json(survey)
    else:
        print_table([_HEADING, *map(_row, survey.robots)])
        for address, problems in survey.problems.items():
            for problem in problems:
                print(plain(f"pi0-ctl: warning: {address}: {problem}"), file=sys.stderr)
    return _failures(survey)


def _row(robot: Robot) -> tuple[str, ...]:
    return (
        robot.name,
        robot.policy_name or robot.policy or "-",
        robot.fingerprint[:8] + (f" ({robot.role})" if robot.role in ("canary", "old") else ""),
        robot.replica,
        robot.state.replace("_", " "),
        f"{robot.last_heard_seconds:.1f} s ago",
        "-" if robot.round_trip_ms is None else f"{robot.round_trip_ms:.0f} ms",
        "-" if robot.starved_share is None else f"{robot.starved_share:.1%}",
    )


def _give_order(arguments: argparse.Namespace, credentials: Credentials) -> list[str]:
    with _open_fleet(arguments, credentials) as fleet:
        survey = fleet.order(arguments.command == "hold", arguments.robot, arguments.reason)
    robots, problems = survey.robots, _failures(survey)
    unconfirmed = sum(not robot.confirmed for robot in robots)
    if arguments.json:
        _print_json(survey)
    else:
        print_table([(robot.name, robot.replica, _outcome(robot)) for robot in robots])
        print(f"{len(robots) - unconfirmed} of {len(robots)} robots confirmed")
    if unconfirmed:
        problems.append(f"{unconfirmed} of {len(robots)} robots did not confirm")
    if arguments.robot is not None and not robots and not problems:
        problems.append(f"no robot is named {arguments.robot!r}; the order stands if one joins")
    return problems


def _outcome(robot: Robot) -> str:
    if robot.confirmed:
        return "confirmed"
    if not robot.can_confirm:
        return "NOT CONFIRMED: it gets no more chunks, but its client may finish the last one"
    state = robot.state.replace("_", " ")
    return f"NOT CONFIRMED: {state}, last heard {robot.last_heard_seconds:.1f} s ago"


def _replay(arguments: argparse.Namespace, credentials: Credentials) -> list[str]:
    try:
        from pi0_client.commands import replay

        return replay.run(arguments, credentials)
    except ImportError as error:
        raise PolicyError(f"this needs pi0-serve[record]: {error}") from None


def _print_json(survey: Survey) -> None:
    print(json.dumps(survey._asdict() | {"robots": list(map(asdict, survey.robots))}))


def _failures(survey: Survey) -> list[str]:
    return [f"{address}: {why}" for address, why in survey.failures.items()]


if __name__ == "__main__":
    sys.exit(main())
