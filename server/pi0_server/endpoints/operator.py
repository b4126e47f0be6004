"""The gRPC methods of pi0.v1.OperatorService. They also answer while the server loads or drains."""

import asyncio
import logging
import time
from collections.abc import Collection
from functools import partial

from grpc import StatusCode

from pi0_client.wire.names import LONGEST_HOLD_REASON, read_robot_name
from pi0_proto import policy_pb2 as pb
from pi0_server.access.access import Access
from pi0_server.catalog.catalog import Catalog
from pi0_server.endpoints.grpc_calls import Call, Handler
from pi0_server.endpoints.limits import EndStream
from pi0_server.endpoints.stream import RobotStream
from pi0_server.fleet.roster import Roster
from pi0_server.monitoring.metrics import Metrics

log = logging.getLogger(__name__)

OPERATOR_SERVICE: str = pb.DESCRIPTOR.services_by_name["OperatorService"].full_name


class OperatorService:
    def __init__(
        self, access: Access, metrics: Metrics, roster: Roster, catalog: Catalog,
        streams: Collection[RobotStream],
    ) -> None:  # fmt: skip
        self._access, self._metrics, self._roster, self._streams = access, metrics, roster, streams
        self._catalog = catalog

    def route(self, method: str, peer: str, authorization: str | None) -> Handler:
        if (operator := self._access.operator(authorization)) is None:
            self._metrics.refusals["token"].inc()
            problem = "it needs an operator's token"
            if not self._access.operators:
                problem += ", and was started without --operator-token-file"
            raise EndStream(StatusCode.PERMISSION_DENIED, problem)
        if method == "ListRobots":
            return Handler(self._list, has_token=True)
        if method in ("Hold", "Resume"):
            serve = self._hold if method == "Hold" else self._resume
            return Handler(partial(serve, {"peer": peer, "holder": operator}), has_token=True)
        raise EndStream(StatusCode.UNIMPLEMENTED, "there is no such method")

    async def _list(self, call: Call) -> None:
        await call.read()
        await call.write(pb.ListRobotsResponse(list=self._robot_list()))

    async def _hold(self, who: dict[str, str], call: Call) -> None:
        request = pb.HoldRequest.FromString(bytes(await call.read() or b""))
        note = f": {request.reason[:LONGEST_HOLD_REASON]!r}" if request.reason else ""
        whom = self._order(request.target, f"an operator holds this robot{note}")
        log.warning("holding %s%s", whom, note, extra=who)
        await asyncio.shield(self._roster.holds.save())  # even if the operator stops waiting
        await call.write(pb.HoldResponse(list=self._robot_list()))

    async def _resume(self, who: dict[str, str], call: Call) -> None:
        request = pb.ResumeRequest.FromString(bytes(await call.read() or b""))
        log.warning("resuming %s", self._order(request.target, None), extra=who)
        await asyncio.shield(self._roster.holds.save())
        await call.write(pb.ResumeResponse(list=self._robot_list()))

    def _order(self, target: pb.Target, hold_reason: str | None) -> str:
        """Return whom it covers, for the log."""
        try:
            name = None if target.all else read_robot_name(target.robot)
        except ValueError as error:
            raise EndStream(StatusCode.INVALID_ARGUMENT, str(error)) from None
        self._roster.holds.set(name, hold_reason)
        for stream in self._streams:
            if name in (None, stream.presence.name):
                stream.pass_on_order()
        return "all robots" if name is None else repr(name)

    def _robot_list(self) -> pb.RobotList:
        versions = self._catalog.versions
        current = [version.policy.description for version in versions if version.role == "current"]
        only = current[0] if len(current) == 1 else pb.DescribeResponse()
        return pb.RobotList(
            robots=self._roster.entries(time.monotonic()),
            policy=only.policy,
            fingerprint=only.fingerprint,
            checkpoints=[version.entry() for version in versions],
            problems=self._catalog.problems,
        )
