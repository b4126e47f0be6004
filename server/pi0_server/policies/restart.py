"""Going on in a fresh process, one path lower, after a fault that leaves the GPU unusable."""

import json
import logging
import os
import sys
from typing import NoReturn

from pi0_model.engine.fallback import Failures

log = logging.getLogger(__name__)

_VARIABLE = "_PI0_SERVE_FAILURES"  # names that begin with PI0_ are settings


def earlier_failures() -> Failures:
    """What the process that this one replaced had tried."""
    paths, first_error = json.loads(os.environ.get(_VARIABLE, "[[], null]"))
    return Failures(tuple(paths), first_error)


def restart(failures: Failures) -> NoReturn:
    """The process id stays, so a supervisor sees no exit. The ports close, and are bound again."""
    log.error("restarting, since this process cannot use the GPU again")
    sys.stdout.flush()
    environment = os.environ | {_VARIABLE: json.dumps(failures)}
    os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], environment)
