"""A Controller's background thread: it sends requests, and carries out `Failover`'s decisions."""

import atexit
import logging
import os
import queue
import random
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from pi0_client.control.loop import Hold, Reply, Request
from pi0_client.control.options import Options
from pi0_client.credentials import Credentials
from pi0_client.errors import (
    InferenceFailed,
    PolicyError,
    ServerFull,
    ServerUnavailable,
    Superseded,
)
from pi0_client.link.agreement import are_one_policy
from pi0_client.link.connection import Broke, Connection, Events, Heard
from pi0_client.link.failover import Failover, Purpose, Search, Verdict
from pi0_client.link.outcomes import Outcomes
from pi0_client.link.search import SearchEnded, Searcher
from pi0_client.link.sender import Sender
from pi0_client.link.vitals import TickCounts, Vitals
from pi0_client.recording.recorder import Track
from pi0_client.wire.replies import Chunk, Description
from pi0_proto import policy_pb2 as pb

log = logging.getLogger("pi0_client")

_FORKED = (
    "this Controller was made before a fork, which its threads did not survive; make a new one"
)


class Status(NamedTuple):
    address: str | None = None  # None while no replica has this robot
    description: Description | None = None
    problem: PolicyError | None = None  # why the last search found nothing
    moves: int = 0
    refused_joins: int = 0
    jpeg_quality: int | None = None
    hold: Hold = Hold()


class _NewEpisode(NamedTuple):
    number: int
    ended: pb.Episode | None  # the outcome of the one before


class _Stop:
    pass


class Link:
    """Values cross in two queues and one immutable `status`, so the control thread never waits."""

    def __init__(
        self,
        addresses: Sequence[str],
        credentials: Credentials,
        options: Options,
        track: Track | None,
    ) -> None:
        self._events: Events = queue.SimpleQueue()  # from the robot, its connections and searches
        self._replies: deque[Reply] = deque()
        self._status = Status(jpeg_quality=options.jpeg_quality)
        self.changed = threading.Event()  # there is a new reply or status
        self.tick_counts = 0, 0  # as in TickCounts; the control thread replaces it on each tick
        self._process = os.getpid()
        self._track = track
        self._has_left = threading.Event()

        # Only the link's thread uses these.
        chance = random.Random()  # its own, since robots often seed the global one alike
        self._failover = Failover(options, chance)
        self._searcher = Searcher(addresses, credentials, self._events)
        self._sender = Sender(options, track)
        self._vitals = Vitals()
        self._outcomes = Outcomes()
        self._connection: Connection | None = None
        self._unsent: Request | None = None
        self._found: dict[Search, Connection] = {}  # replicas that are joined, but not moved to
        self._searches = 0
        self._thread = threading.Thread(target=self._run, name="pi0-link", daemon=True)
        atexit.register(self._leave_at_exit)
        self._thread.start()

    @property
    def status(self) -> Status:
        if os.getpid() != self._process:
            return self._status._replace(address=None, problem=PolicyError(_FORKED))
        return self._status

    @property
    def hold(self) -> Hold:
        return self._status.hold

    @property
    def has_replies(self) -> bool:
        return bool(self._replies)

    def take_replies(self) -> Iterator[Reply]:
        while self._replies:
            yield self._replies.popleft()

    def submit(self, request: Request) -> None:
        self._events.put(request)

    def start_episode(self, number: int, ended: pb.Episode | None) -> None:
        self._events.put(_NewEpisode(number, ended))

    def stop(self) -> None:
        """It takes no lock, so the garbage collector may call it from anywhere."""
        self._events.put(_Stop())

    def join(self) -> None:
        """Until outcomes are counted, the replica is left, and the recording is on the disk."""
        if os.getpid() == self._process:
            self._has_left.wait()

    def _leave_at_exit(self) -> None:
        """Or a program that ends without `close` would show as a robot that is cut off."""
        self.stop()
        self.join()

    def _run(self) -> None:
        try:
            while True:
                self._decide(time.monotonic())
                for event in self._next_events():
                    if isinstance(event, _Stop):
                        return
                    self._handle(event)
        finally:
            self._leave()

    def _next_events(self) -> Iterator[object]:
        """All that are waiting, so that no decision overlooks what a replica has already said."""
        now = time.monotonic()
        wake_at = min(self._failover.next_decision_at(now), self._vitals.next_status_at)
        try:
            yield self._events.get(timeout=max(wake_at - now, 0))
            while True:
                yield self._events.get_nowait()
        except queue.Empty:
            return

    def _handle(self, event: object) -> None:
        if isinstance(event, Request):
            self._unsent = event
        elif isinstance(event, _NewEpisode):
            self._failover.start_episode(event.number)
            self._unsent = None
            if event.ended is not None:
                self._outcomes.add(event.ended)
        elif isinstance(event, SearchEnded):
            self._on_search_ended(event)
        elif isinstance(event, Heard) and event.connection is self._connection:
            self._on_heard(event)
        elif isinstance(event, Broke) and event.connection is self._connection:
            self._failover.on_broken()
            self._record("disconnect", str(event.reason))
            self._publish(address=None)
            self._reply(*self._sender.abandon(event.reason, time.monotonic()))

    def _decide(self, now: float) -> None:
        for search, found in list(self._found.items()):
            self._consider_moving(search, found, now)
        if new_search := self._failover.search_to_start(now):
            self._searches += 1
            threading.Thread(
                target=self._searcher.run, args=[new_search], name="pi0-search", daemon=True
            ).start()
        if now >= self._vitals.next_status_at:
            self._vitals.sample(now, TickCounts(*self.tick_counts))
            self._send_status()
        connection, request = self._connection, self._unsent
        if connection:
            self._outcomes.send(connection)
        if connection and request and self._failover.may_send and self._sender.has_capacity:
            self._unsent = None
            try:
                if request.fingerprint != connection.description.fingerprint:
                    raise Superseded("the robot has moved to another checkpoint")
                self._sender.send(request, connection)
                self._failover.silence.start(time.monotonic())
            except Exception as error:
                self._reply(Reply(request, error))

    def _on_heard(self, heard: Heard) -> None:
        failover, response = self._failover, heard.response
        failover.silence.hear(heard.at)
        if response.notice == pb.NOTICE_DRAINING:
            failover.on_draining()
        elif response.notice == pb.NOTICE_OUTDATED:
            failover.on_outdated()
        elif response.notice == pb.NOTICE_ORDER:
            self._vitals.obey(response.order)
            self._confirm_hold()
        if (reply := self._sender.receive(heard)) is None:
            return
        if self._sender.is_idle:
            failover.silence.end(heard.at)
        if isinstance(reply.outcome, Chunk):
            failover.on_chunk(
                reply.request.episode, reply.outcome.fingerprint, response.chunk.robots
            )
            if self._status.problem:
                self._publish(problem=None)
        elif isinstance(reply.outcome, InferenceFailed):
            failover.on_failed_inference()
        self._reply(reply)

    def _confirm_hold(self) -> None:
        """In this order, so that no tick after a confirmation gives an action."""
        if (hold := self._vitals.hold).reason != self._status.hold.reason:
            log.warning("%s", hold.reason or "an operator has resumed this robot")
            self._record("hold" if hold.reason else "resume", hold.reason or "")
        self._publish(hold=hold)
        self._send_status()

    def _send_status(self) -> None:
        if self._connection:
            self._connection.tell(self._vitals.status(TickCounts(*self.tick_counts)))

    def _on_search_ended(self, ended: SearchEnded) -> None:
        self._searches -= 1
        if isinstance(ended.outcome, Connection):
            self._found[ended.search] = ended.outcome
            return
        error, was_needed = ended.outcome, self._failover.end_search(ended.search, time.monotonic())
        if ended.search.purpose is Purpose.UPDATE and isinstance(error, ServerFull):
            log.warning("there is no room yet for this robot on its new checkpoint: %s", error)
        elif ended.search.purpose is Purpose.UPDATE:
            log.warning("this robot keeps its old checkpoint for now: %s", error)
        if was_needed and str(error):  # one with no text had no other address to try
            if str(error) != str(self._status.problem):
                log.warning("no replica takes this robot yet: %s", error)
            refused = self._status.refused_joins + isinstance(error, ServerFull)
            self._publish(problem=error, refused_joins=refused)

    def _consider_moving(self, search: Search, new: Connection, now: float) -> None:
        old, verdict = self._connection, self._failover.verdict(search, new.description, now)
        if verdict is Verdict.WAIT:
            return
        del self._found[search]
        self._failover.end_search(search, now)
        if verdict is Verdict.STAY or new.broken or new.is_draining:
            return new.close()
        self._failover.on_moved(new.address, new.description, now)
        if new.is_outdated:  # it said so before it was ours
            self._failover.on_outdated()
        self._connection, moves = new, self._status.moves + bool(old)
        self._record("move" if old else "join", f"{new.address}, {new.description.checkpoint}")
        self._vitals.on_moved(new.latest_order)
        self._confirm_hold()
        self._publish(address=new.address, description=new.description, problem=None, moves=moves)
        silent = ServerUnavailable("the replica fell silent")
        self._reply(*self._sender.abandon(silent, now, was_silent=True))
        if old:
            threading.Thread(target=old.leave, name="pi0-leave", daemon=True).start()
            log.info(
                "moved from %s to %s, %s", old.address, new.address, new.description.checkpoint
            )
            if not are_one_policy(old.description, new.description):
                log.warning(
                    "this robot has gone from %s to %s, as an update that no name confirms",
                    *(old.description.checkpoint, new.description.checkpoint),
                )

    def _record(self, kind: str, text: str) -> None:
        if self._track:
            self._track.event(kind, text)

    def _reply(self, *replies: Reply) -> None:
        self._replies.extend(replies)
        self._publish(jpeg_quality=self._sender.jpeg_quality)

    def _publish(self, **changes: Any) -> None:
        self._status = self._status._replace(**changes)
        self.changed.set()

    def _leave(self) -> None:
        try:
            for connection in self._found.values():
                connection.close()
            if self._connection:
                self._outcomes.finish(self._connection)
                self._connection.leave()
            self._publish(address=None)
            if self._track:
                self._track.recorder.close()
        finally:
            self._has_left.set()
        atexit.unregister(self._leave_at_exit)
        while self._searches:  # one may yet join a replica
            if isinstance(event := self._events.get(), SearchEnded):
                self._searches -= 1
                if isinstance(event.outcome, Connection):
                    event.outcome.close()
