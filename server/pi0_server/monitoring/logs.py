"""Log lines, as text or as one JSON object each."""

import json
import logging
from dataclasses import dataclass
from datetime import datetime, timezone
from functools import lru_cache

from pi0_model.errors import SetupError

log = logging.getLogger(__name__)

_FIELDS = ("robot", "policy", "request", "peer", "holder", "cause")  # given as `extra`


class _Text(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        fields = "".join(f" {name}={value!r}" for name, value in _fields(record).items())
        return super().formatMessage(record) + fields


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, timezone.utc).isoformat(),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **_fields(record),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line)


@dataclass
class RobotLog:
    """Lines about one robot, with the fields that say which."""

    robot: str
    peer: str
    holder: str

    def __post_init__(self) -> None:
        # An evaluation opens a stream for each request, so a connection's streams share these.
        self._causes = _causes_logged_for(self.peer)

    def name(self, robot: str) -> None:
        """A robot that joins gets warnings of its own, even behind a proxy."""
        self.robot, self._causes = robot, set()

    def write(self, level: int, message: str, **fields: object) -> None:
        who = {"robot": self.robot, "peer": self.peer, "holder": self.holder}
        log.log(level, "%s", message, extra=who | fields)

    def once(self, cause: str, message: str, request_id: int) -> None:
        """A robot repeats its mistake on every request, so only the first is a warning."""
        level = logging.DEBUG if cause in self._causes else logging.WARNING
        self._causes.add(cause)
        self.write(level, message, request=request_id, cause=cause)


@lru_cache(1024)
def _causes_logged_for(peer: str) -> set[str]:
    return set()


def describe_error(error: Exception) -> str:
    return str(error) if isinstance(error, SetupError) else f"{type(error).__name__}: {error}"


def configure(style: str, level: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(
        _Json() if style == "json" else _Text("%(asctime)s %(levelname)s %(message)s")
    )
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(True)
    for package in ("pi0_model", "pi0_server"):
        logging.getLogger(package).setLevel(level.upper())


def _fields(record: logging.LogRecord) -> dict[str, object]:
    return {name: vars(record)[name] for name in _FIELDS if vars(record).get(name) is not None}
