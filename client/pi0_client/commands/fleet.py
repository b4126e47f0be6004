"""An operator's calls to every replica at once, and their answers as one list of robots."""

import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, as_completed
from concurrent.futures import TimeoutError as LookUpTimeout
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import grpc

from pi0_client.credentials import Credentials
from pi0_client.link.channel import explain, open_channel
from pi0_client.link.replicas import resolve
from pi0_client.wire.names import LONGEST_HOLD_REASON, read_robot_name
from pi0_client.wire.replies import enum_name
from pi0_proto import policy_pb2 as pb
from pi0_proto.policy_pb2_grpc import OperatorServiceStub

_POLL_SECONDS = 0.05


@dataclass(frozen=True)
class Robot:
    """policy.proto's RobotEntry explains the fields."""

    name: str
    id: str
    policy: str
    policy_name: str
    fingerprint: str
    role: str  # of that checkpoint, as in CheckpointEntry
    replica: str
    peer: str
    state: str
    last_heard_seconds: float
    round_trip_ms: float | None
    starved_share: float | None
    can_confirm: bool
    confirmed: bool


class Survey(NamedTuple):
    robots: list[Robot]
    failures: dict[str, str]  # why a replica gave no answer, by its address
    problems: dict[str, list[str]]  # why one does not serve its policies file as written


class Fleet:
    def __init__(self, names: Sequence[str], credentials: Credentials, timeout: float) -> None:
        self._metadata, self._timeout = credentials.metadata(), timeout
        self._credentials = credentials
        self._look_ups = {_look_up(name): name for name in names}  # those not yet used
        self._channels: dict[str, grpc.Channel] = {}

    def close(self) -> None:
        for channel in self._channels.values():
            channel.close()

    def survey(self) -> Survey:
        return self._ask_all("ListRobots", pb.ListRobotsRequest())

    def order(self, hold: bool, robot: str | None, reason: str = "") -> Survey:
        """Hold or resume the robots of one name, or all, and wait for them to confirm it."""
        name = None if robot is None else read_robot_name(robot)
        # No reason, however long or badly encoded, may keep a hold from taking effect.
        reason = reason[:LONGEST_HOLD_REASON].encode(errors="replace").decode()
        target = pb.Target(all=True) if name is None else pb.Target(robot=name)
        request = (
            pb.HoldRequest(target=target, reason=reason)
            if hold
            else pb.ResumeRequest(target=target)
        )
        robots, failures, _ = self._ask_all("Hold" if hold else "Resume", request)
        deadline = time.monotonic() + self._timeout
        while True:  # at least once, since a robot that is changing replicas may be in neither list
            time.sleep(_POLL_SECONDS)
            # The order is never repeated: a resume would undo another operator's new hold.
            reachable = self._channels.keys() - failures.keys()
            latest, lost, problems = self._ask(reachable, "ListRobots", pb.ListRobotsRequest())
            failures |= lost
            # One that has left since the order stays in the list, as it was last seen.
            robots = _in_order({robot.id: robot for robot in robots + latest}.values())
            judged = [_judged(robot, hold) for robot in robots if name in (None, robot.name)]
            if all(r.confirmed or not r.can_confirm for r in judged) or time.monotonic() > deadline:
                return Survey(judged, failures, problems)

    def _ask_all(self, method: str, request: object) -> Survey:
        robots, failures, problems = self._ask(self._addresses(), method, request)
        why = f"looking up this name took over {self._timeout:g} s"
        return Survey(robots, failures | dict.fromkeys(self._look_ups.values(), why), problems)

    def _addresses(self) -> Iterator[str]:
        """Each replica once, as soon as it is known, so that a slow name delays no other."""
        yield from self._channels
        with suppress(LookUpTimeout):
            for look_up in as_completed(self._look_ups, self._timeout):
                name = self._look_ups.pop(look_up)
                for address in look_up.result():
                    if address not in self._channels:
                        self._channels[address] = open_channel(address, name, self._credentials)
                        yield address

    def _ask(self, addresses: Iterable[str], method: str, request: object) -> Survey:
        calls = {}
        for address in addresses:  # all start before any is awaited
            stub = OperatorServiceStub(self._channels[address])
            calls[address] = getattr(stub, method).future(request, self._timeout, self._metadata)
        robots, failures, problems = [], {}, {}
        for address, call in calls.items():
            try:
                answer = call.result().list
            except grpc.RpcError as error:
                is_old = error.code() == grpc.StatusCode.UNIMPLEMENTED
                why = explain(error, self._credentials.uses_tls)
                failures[address] = "it has no operator's calls" if is_old else why
            else:
                robots += [_read_robot(entry, answer, address) for entry in answer.robots]
                if answer.problems:
                    problems[address] = list(answer.problems)
        # A robot that has failed over is still listed, as cut off, by the replica that lost it.
        robots.sort(key=lambda robot: (robot.state != "cut_off", -robot.last_heard_seconds))
        return Survey(_in_order({robot.id: robot for robot in robots}.values()), failures, problems)


def _look_up(name: str) -> Future[list[str]]:
    """On a daemon thread, since the program could not exit before a pool's thread had ended."""
    found: Future[list[str]] = Future()
    threading.Thread(target=lambda: found.set_result(_replicas_behind(name)), daemon=True).start()
    return found


def _replicas_behind(name: str) -> list[str]:
    """A host with both kinds of address is one replica, which may listen on only IPv4."""
    addresses = resolve(name) or [name]
    return [address for address in addresses if not address.startswith("[")] or addresses


def _read_robot(entry: pb.RobotEntry, answer: pb.RobotList, replica: str) -> Robot:
    roles = {(each.policy_name, each.fingerprint): each.role for each in answer.checkpoints}
    return Robot(
        name=entry.name,
        id=entry.id,
        policy=answer.policy,
        role=roles.get((entry.policy_name, entry.fingerprint), ""),
        policy_name=entry.policy_name,
        fingerprint=entry.fingerprint or answer.fingerprint,
        replica=replica,
        peer=entry.peer,
        state=enum_name(pb.RobotState, entry.state),
        last_heard_seconds=entry.last_heard_seconds,
        round_trip_ms=entry.round_trip_ms or None,
        starved_share=entry.starved_share if entry.can_confirm else None,
        can_confirm=entry.can_confirm,
        confirmed=entry.confirmed,
    )


def _judged(robot: Robot, hold: bool) -> Robot:
    """Confirming some order is not enough: the robot must be as this one wants it."""
    if not robot.can_confirm:  # it is served again; but after a hold, it may finish its chunk
        return replace(robot, confirmed=not hold and robot.state != "held")
    wanted = robot.state == "held" if hold else robot.state not in ("held", "cut_off")
    return replace(robot, confirmed=robot.confirmed and wanted)


def _in_order(robots: Iterable[Robot]) -> list[Robot]:
    return sorted(robots, key=lambda robot: (robot.name, robot.id))
