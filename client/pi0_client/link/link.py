"""A Controller's background thread: it sends requests, and keeps a replica to send them to."""

import logging
import math
import random
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent import futures
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from pi0_client.control.action_buffer import Ticket
from pi0_client.credentials import Credentials
from pi0_client.errors import InferenceFailed, PolicyError, ServerFull, ServerUnavailable
from pi0_client.link.connection import Connection
from pi0_client.link.replicas import Directory, first_to_accept
from pi0_client.wire.replies import Chunk, Description, read_chunk
from pi0_proto import policy_pb2 as pb

log = logging.getLogger("pi0_client")

_CONNECT_SECONDS = 2.0
_SILENCE_SECONDS = 0.12  # three of the server's heartbeats
_RETRY_SECONDS = (0.05, 1.0)  # from the first failed search to the longest wait
_BALANCE_SECONDS = (1.0, 10.0)
_PROXY_SECONDS = 1.0
_POLL_SECONDS, _IDLE_SECONDS = 0.02, 0.5
_INTERFACE = (
    *("cameras", "state_dim", "state_names", "action_dim", "action_names"),
    *("horizon", "control_hz", "raw_units"),
)


class Job(NamedTuple):
    ticket: Ticket
    episode: int
    build: Callable[[Description], pb.InferRequest]


class Reply(NamedTuple):
    ticket: Ticket
    outcome: Chunk | Exception
    arrived_at: float


@dataclass
class _Sent:
    job: Job
    response: futures.Future[pb.InferResponse]
    at: float


@dataclass
class _Search:
    found: futures.Future[Connection]
    episode: int
    for_balance: bool


class Link:
    """The control thread sets `episode`, calls `submit` and takes `replies`, and never waits.

    All else belongs to the link's thread, which looks at the whole state each time that it wakes.
    """

    def __init__(
        self,
        addresses: Sequence[str],
        credentials: Credentials,
        declare: Callable[[Description], pb.Join],
        pin: bool,
    ) -> None:
        self.episode = 0
        self.replies: deque[Reply] = deque()
        self.changed = threading.Event()  # there is a reply, or a replica
        self.connection: Connection | None = None
        self.interface: Description | None = None  # the first replica's
        self.moves = self.refusals = 0
        self.problem: PolicyError | None = None  # why the last search found nothing
        self._logged = ""

        self._directory, self._declare, self._pin = Directory(addresses), declare, pin
        self._credentials = credentials
        self._jobs: deque[Job] = deque(maxlen=1)
        self._sent: _Sent | None = None
        self._search: _Search | None = None
        self._pinned: tuple[int, str] | None = None  # an episode, and its fingerprint
        self._searched_episode = -1
        self._next_search = self._next_balance = 0.0
        self._retry_wait, self._balance_wait = _RETRY_SECONDS[0], _BALANCE_SECONDS[0]
        self._silence_limit = _SILENCE_SECONDS
        self._network_seconds: deque[float] = deque([0.0], maxlen=10)
        self._failed = False  # this replica's last answer was an error of its own
        self._robots = 0  # on this replica
        self._closed = False
        self._wake = threading.Event()
        self._thread = threading.Thread(target=self._run, name="pi0-link", daemon=True)
        self._thread.start()

    @property
    def is_up(self) -> bool:
        return (connection := self.connection) is not None and not connection.broken

    def submit(self, job: Job) -> None:
        self._jobs.append(job)
        self._wake.set()

    def close(self) -> None:
        self._closed = True
        self._wake.set()
        self._thread.join()

    def _run(self) -> None:
        try:
            while not self._closed:
                self._wake.clear()
                self._collect()
                self._adopt()
                self._start_search()
                self._send()
                unwell = self._is_unwell()
                self._wake.wait(
                    _POLL_SECONDS if unwell else min(self._silence_left(), _IDLE_SECONDS)
                )
        finally:
            self._abandon_search()
            if self.connection:
                self.connection.close()

    def _send(self) -> None:
        connection = self.connection
        if not self._jobs or connection is None:
            return
        if (
            connection.draining
            and not self._fingerprint()
            and self._searched_episode < self.episode
        ):
            return  # a new episode is the moment to move to a new checkpoint
        job = self._jobs.popleft()
        try:
            if job.episode != self.episode:
                raise ServerUnavailable("the episode has ended")
            request = job.build(connection.description)
            if job.ticket.deadline is not None:
                left = job.ticket.deadline - time.monotonic() - max(self._network_seconds)
                request.deadline_ms = 1e3 * max(left, 0)
            response = connection.send(request)
        except Exception as error:
            return self._reply(job, error)
        # After an abandoned request, silence is still counted from that one.
        self._sent = _Sent(job, response, self._sent.at if self._sent else time.monotonic())
        response.add_done_callback(lambda _: self._wake.set())

    def _collect(self) -> None:
        sent, connection = self._sent, self.connection
        if sent is None or connection is None or not sent.response.done():
            return
        self._sent = None
        try:
            response = sent.response.result()
            chunk = read_chunk(response, connection.description)
        except PolicyError as error:
            self._failed = isinstance(error, InferenceFailed)
            return self._reply(sent.job, error)
        elapsed = time.monotonic() - sent.job.ticket.issued_at
        self._network_seconds.append(min(elapsed - chunk.timings.total_ms / 1e3, _SILENCE_SECONDS))
        self._silence_limit = max(0.8 * self._silence_limit, _SILENCE_SECONDS)
        self.problem, self._failed, self._robots = None, False, response.chunk.robots
        self._next_search, self._retry_wait = 0.0, _RETRY_SECONDS[0]
        self._pinned = sent.job.episode, chunk.fingerprint
        self._reply(sent.job, chunk)

    def _reply(self, job: Job, outcome: Chunk | Exception) -> None:
        self.replies.append(Reply(job.ticket, outcome, time.monotonic()))
        self.changed.set()

    def _fingerprint(self) -> str | None:
        """The one that this episode must keep."""
        pinned = self._pinned
        return pinned[1] if self._pin and pinned and pinned[0] == self.episode else None

    def _silence_left(self) -> float:
        """Seconds until the replica counts as silent; negative once it does."""
        if self._sent is None or self.connection is None:
            return math.inf
        quiet = time.monotonic() - max(self._sent.at, self.connection.heard_at)
        return self._silence_limit + min(self._network_seconds) - quiet

    def _is_unwell(self) -> bool:
        connection = self.connection
        gone = connection is None or bool(connection.broken) or connection.draining
        return gone or self._failed or self._silence_left() < 0

    def _start_search(self) -> None:
        now, urgent, connection = time.monotonic(), self._is_unwell(), self.connection
        if self._search and urgent and self._search.for_balance:
            self._abandon_search()
        if urgent:
            is_due = now >= self._next_search or self._searched_episode < self.episode
        else:
            is_due = now >= self._next_balance and self._robots > 1
        if self._search or not is_due:
            return
        search = self._search = _Search(futures.Future(), self.episode, for_balance=not urgent)
        search.found.add_done_callback(lambda _: self._wake.set())
        attempt = partial(self._attempt, None if urgent else self._robots - 1)
        here = connection.address if connection else None
        # Our own address may be a proxy's, with other replicas behind it. But if it is one
        # overloaded server's, a fleet that reconnected at each silence would finish it off.
        if urgent:
            try_here = not -_PROXY_SECONDS < self._silence_left() < 0
        else:
            try_here = self._balance_wait == _BALANCE_SECONDS[1]

        def run() -> None:
            try:
                order = [a for a in self._directory.candidates(last=here) if a != here or try_here]
                search.found.set_result(first_to_accept(order if urgent else order[:2], attempt))
            except Exception as error:
                search.found.set_exception(error)

        threading.Thread(target=run, name="pi0-search", daemon=True).start()

    def _attempt(self, fewer_robots_than: int | None, address: str) -> Connection:
        """On a thread of its own."""
        name = self._directory.name_of(address)
        connection = Connection(address, self._credentials, _CONNECT_SECONDS, name, self._wake.set)
        try:
            self._check_suits(connection)
            if fewer_robots_than is not None and connection.description.robots >= fewer_robots_than:
                raise ServerUnavailable(f"{address} is no less busy")
            join = pb.InferRequest(join=self._declare(connection.description))
            response = connection.send(join).result(_CONNECT_SECONDS)
            if not response.HasField("joined"):
                raise PolicyError(f"{address} refused to be joined: {response.error.message}")
        except BaseException:
            connection.close()
            raise
        return connection

    def _check_suits(self, connection: Connection) -> None:
        offered, where = connection.description, connection.address
        if self.interface:
            changed = [n for n in _INTERFACE if getattr(offered, n) != getattr(self.interface, n)]
            if changed:
                raise PolicyError(f"{where} has a different interface: {', '.join(changed)}")
        if self._fingerprint() not in (None, offered.fingerprint):
            raise PolicyError(
                f"{where} has another checkpoint, which is allowed only after reset()"
            )

    def _adopt(self) -> None:
        search, old, now = self._search, self.connection, time.monotonic()
        if search is None or not search.found.done():
            return
        error = search.found.exception()
        if not error and self._sent and self._silence_left() > 0:
            return  # make before break: the chunk that is on its way is still wanted
        self._search, self._searched_episode = None, search.episode
        self._next_balance = now + random.SystemRandom().uniform(0.5, 1.5) * self._balance_wait
        self._balance_wait = min(2 * self._balance_wait, _BALANCE_SECONDS[1])
        if not search.for_balance:
            self._next_search = now + self._retry_wait
            self._retry_wait = min(2 * self._retry_wait, _RETRY_SECONDS[1])
        if error:
            if not search.for_balance and str(error):  # an empty one had nowhere to look
                self._report(error)
            return
        new = search.found.result()
        try:
            self._check_suits(new)  # the episode's first chunk may have come meanwhile
        except PolicyError:
            new.close()
            return
        if self._sent:
            # A slow uplink looks like silence, and must not make every request start again.
            self._silence_limit *= 2
            self._reply(self._sent.job, ServerUnavailable("the replica fell silent"))
        self.interface = self.interface or new.description
        self.connection, self._sent, self._failed, self._robots = new, None, False, 0
        self.problem, self._logged = None, ""
        if old:
            old.close()
            self.moves += 1
            log.info("moved from %s to %s", old.address, new.address)
        self.changed.set()

    def _report(self, error: BaseException) -> None:
        self.refusals += isinstance(error, ServerFull)
        if str(error) != self._logged:
            self._logged = str(error)
            log.warning("no replica takes this robot yet: %s", error)
        self.problem = error if isinstance(error, PolicyError) else PolicyError(repr(error))

    def _abandon_search(self) -> None:
        def discard(found: futures.Future[Connection]) -> None:
            if not found.exception():
                found.result().close()

        if self._search:
            self._search.found.add_done_callback(discard)
            self._search = None
