"""`pi0-ctl replay`: send a recording's requests to a server, and compare the chunks."""

import argparse
import json
from collections.abc import Iterator
from contextlib import closing
from dataclasses import asdict, dataclass, field
from datetime import date, datetime, time
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from pi0_client.commands.terminal import plain, print_table
from pi0_client.credentials import Credentials
from pi0_client.errors import (
    InferenceFailed,
    InvalidObservation,
    PolicyError,
    ServerBusy,
    UnknownPolicy,
)
from pi0_client.link.channel import read_address
from pi0_client.link.connection import Connection
from pi0_client.recording.entries import Event, Request, Tick
from pi0_client.recording.reader import Exchange, read_recording
from pi0_client.wire.matrices import read_values
from pi0_client.wire.names import read_robot_name
from pi0_client.wire.replies import name_checkpoint, read_chunk
from pi0_proto import policy_pb2 as pb

if TYPE_CHECKING:
    from pi0_client.recording.drawing import Drawing

_TRIES_WHILE_BUSY = 5


@dataclass(frozen=True)
class Comparison:
    """Of one chunk. If the server refused its request, there is an error and no difference."""

    robot: str
    time: str
    policy_name: str  # of the server's policy that answered
    recorded_fingerprint: str
    fingerprint: str
    difference: float | None = None  # the largest, in robot units
    step: int | None = None  # where that is
    joint: int | None = None
    error: str | None = None


@dataclass
class Stretch:
    """The part of a recording to replay. A time with no zone is local."""

    robot: str | None
    start: datetime | time | None
    end: datetime | time | None
    _days: set[date] = field(default_factory=set)

    def includes(self, entry: Request | Tick | Event) -> bool:
        is_gap = isinstance(entry, Event) and entry.kind == "gap"  # it may be any robot's
        if self.robot not in (None, entry.source.robot) and not is_gap:
            return False
        at = _local_time(entry.at)
        if (self.start and at < _on_day(self.start, at)) or (
            self.end and at > _on_day(self.end, at)
        ):
            return False
        if isinstance(self.start, time) or isinstance(self.end, time):
            self._days.add(at.date())
            if len(self._days) > 1:
                raise PolicyError(
                    "the recording has those times on several days; give the date too"
                )
        return True


class _Server:
    """A connection for each recorded checkpoint. If that is still loaded, it answers again."""

    def __init__(self, arguments: argparse.Namespace, credentials: Credentials) -> None:
        address = read_address(arguments.address)
        self._connect = partial(Connection, address, credentials, arguments.timeout)
        self._policy = arguments.policy
        self._connections: dict[tuple[str, str], Connection] = {}

    def connection_for(self, chunk: pb.Chunk) -> Connection:
        key = (self._policy, "") if self._policy else (chunk.policy_name, chunk.fingerprint)
        if key not in self._connections:
            try:
                self._connections[key] = self._connect(pb.Choice(policy=key[0], fingerprint=key[1]))
            except UnknownPolicy as error:
                raise UnknownPolicy(f"{error}. --policy chooses which one answers") from None
        return self._connections[key]

    def close(self) -> None:
        for connection in self._connections.values():
            connection.close()


def run(arguments: argparse.Namespace, credentials: Credentials) -> list[str]:
    robot = None if arguments.robot is None else read_robot_name(arguments.robot)
    stretch = Stretch(robot, arguments.start, arguments.end)
    drawing = None
    if arguments.draw:
        from pi0_client.recording.drawing import Drawing  # the server's image has no matplotlib

        drawing = Drawing(arguments.draw)
    comparisons, events = [], []
    with closing(_Server(arguments, credentials)) as server:
        for entry in _select(arguments.recording, stretch):
            if isinstance(entry, Exchange):
                connection = server.connection_for(entry.response.chunk)
                comparisons.append(_compare(entry, connection, arguments.timeout, drawing))
                continue
            if isinstance(entry, Event):
                events.append(entry)
            if drawing:
                drawing.add(entry)
    if not comparisons:
        raise PolicyError(f"{arguments.recording} has no chunk of that robot and time")
    _print(comparisons, events, arguments.json)
    if drawing:
        drawing.save(connection.description)
    errors = [each.error for each in comparisons if each.error]
    return [f"{len(errors)} requests got no chunk; the first: {errors[0]}"] if errors else []


def _select(recording: Path, stretch: Stretch) -> Iterator[Exchange | Tick | Event]:
    for entry in read_recording(recording.expanduser()):
        if not isinstance(entry, Exchange):
            if stretch.includes(entry):
                yield entry
        elif entry.response.HasField("chunk") and stretch.includes(entry.request):
            yield entry


def _compare(
    exchange: Exchange, connection: Connection, timeout: float, drawing: "Drawing | None"
) -> Comparison:
    request, chunk = exchange.request, exchange.response.chunk
    recorded = read_values(chunk.actions).reshape(chunk.actions.rows, chunk.actions.columns)
    served = connection.description
    robot, at = request.source.robot, _timestamp(request.at)
    which = robot, at, served.policy_name, chunk.fingerprint, served.fingerprint
    replayed = None
    try:
        replayed = _ask_again(request.message, connection, timeout)
        if replayed.shape[1] != recorded.shape[1]:
            raise InferenceFailed(
                f"an action has {replayed.shape[1]} values, unlike the recording's"
            )
    except (InvalidObservation, InferenceFailed, ServerBusy) as error:
        return Comparison(*which, error=str(error))
    finally:
        if drawing:
            drawing.add_plan(exchange, recorded, replayed)
    steps = min(len(recorded), len(replayed))  # another checkpoint may have another horizon
    differences = np.abs(recorded[:steps] - replayed[:steps])
    step, joint = np.unravel_index(differences.argmax(), differences.shape)
    return Comparison(*which, float(differences.max()), int(step), int(joint))


def _ask_again(message: pb.InferRequest, connection: Connection, timeout: float) -> NDArray[Any]:
    message.ClearField("deadline_ms")  # it must not push ahead of robots, or count in their metrics
    message.ClearField("report")
    message.replay = True
    for _ in range(_TRIES_WHILE_BUSY):
        # On a stream of its own, since a stream remembers its cameras, and robots differ in those.
        (response,) = connection.send_side_by_side([message], timeout)
        if response.error.code != pb.ERROR_CODE_BUSY:
            break
    return read_chunk(response, connection.description).actions


def _print(chunks: list[Comparison], events: list[Event], as_json: bool) -> None:
    compared = [each for each in chunks if each.difference is not None]
    worst = sorted(compared, key=lambda each: each.difference or 0, reverse=True)
    largest = worst[0].difference if worst else None
    happenings = [(_timestamp(e.at), e.source.robot, e.kind, e.text) for e in events]
    if as_json:
        keys = "time", "robot", "kind", "text"
        report = {
            "largest_difference": largest,
            "fingerprint": chunks[-1].fingerprint,
            "chunks": list(map(asdict, chunks)),
            "events": [dict(zip(keys, row, strict=True)) for row in happenings],
        }
        return print(json.dumps(report))
    if happenings:
        print_table([("TIME", "ROBOT", "EVENT", ""), *happenings])
        print()
    rows = [(c.time, c.robot, f"{c.difference:.3g}", str(c.step), str(c.joint)) for c in worst[:5]]
    print_table([("TIME", "ROBOT", "LARGEST DIFFERENCES", "STEP", "JOINT"), *rows])
    print(f"\ncompared {len(compared)} of {len(chunks)} chunks")
    for recorded, *now in sorted(
        {(c.recorded_fingerprint, c.policy_name, c.fingerprint) for c in chunks}
    ):
        print(plain(f"recorded with {recorded}, and replayed with {name_checkpoint(*now)}"))


def _local_time(at: int) -> datetime:
    return datetime.fromtimestamp(at / 1e9).astimezone()


def _timestamp(at: int) -> str:
    return _local_time(at).isoformat(timespec="milliseconds")


def _on_day(moment: datetime | time, day: datetime) -> datetime:
    if isinstance(moment, time):
        moment = datetime.combine(day.astimezone(moment.tzinfo).date(), moment)
    return moment.astimezone()
