"""Telling a server how episodes ended, so that it counts each once."""

import logging
import threading
import time
from collections import deque
from concurrent.futures import Future
from contextlib import suppress

from pi0_client.errors import PolicyError
from pi0_client.link.connection import Connection
from pi0_proto import policy_pb2 as pb

log = logging.getLogger("pi0_client")

_RESEND_SECONDS = 60.0
_CLOSE_SECONDS = 3.0


class Outcomes:
    """A replica counts an id once, so an outcome is only ever sent to one replica."""

    def __init__(self) -> None:
        self._unsent: deque[pb.Episode] = deque()  # few: no replica, no more episodes
        self._followers: list[threading.Thread] = []

    def add(self, episode: pb.Episode) -> None:
        self._unsent.append(episode)

    def send(self, connection: Connection) -> None:
        """If the connection is broken, they wait for the next."""
        while self._unsent and not connection.broken:
            self._send_first(connection)

    def finish(self, connection: Connection) -> None:
        """There will be no next connection. It blocks until all are counted, but not for long."""
        while self._unsent:
            self._send_first(connection)
        deadline = time.monotonic() + _CLOSE_SECONDS
        for follower in self._followers:
            follower.join(max(deadline - time.monotonic(), 0))
        if any(follower.is_alive() for follower in self._followers):
            log.warning("%s has not confirmed the last episode's outcome", connection.address)

    def _send_first(self, connection: Connection) -> None:
        request = pb.InferRequest(episode=self._unsent.popleft())
        if not connection.takes_episodes:
            return log.warning("%s is too old to count an episode's outcome", connection.address)
        try:
            reply = connection.send(request)  # from here, so that it precedes our goodbye
        except PolicyError:
            reply = None
        follower = threading.Thread(
            target=_see_counted, args=[connection, request, reply], name="pi0-outcome", daemon=True
        )
        with suppress(RuntimeError):  # Python 3.12 starts no thread once the program is ending
            follower.start()
        self._followers = [each for each in (*self._followers, follower) if each.is_alive()]


def _see_counted(
    connection: Connection, request: pb.InferRequest, reply: Future[pb.InferResponse] | None
) -> None:
    try:
        if reply and not reply.exception():
            response = reply.result()
        else:  # the stream has ended, before or after the server read it
            response = connection.send_apart(request, _RESEND_SECONDS)
        if not response.HasField("counted"):
            raise PolicyError(response.error.message)
    except PolicyError as error:
        log.warning("an episode's outcome may not have been counted: %s", error)
