"""From the command line to an exit status."""

import logging
import os
import re
import sys
from functools import partial
from typing import NoReturn

import uvloop
from pydantic import ValidationError
from pydantic_settings import SettingsError

from pi0_server.access.access import read_access
from pi0_server.monitoring import logs
from pi0_server.policies.loader import Loader
from pi0_server.server import read_entries, serve
from pi0_server.settings import Settings, flag_for
from pi0_server.slips import find_slips

log = logging.getLogger(__name__)


def run() -> NoReturn:
    if slips := find_slips(sys.argv[1:], os.environ):
        _exit(2, "; ".join(slips))
    try:
        settings = Settings(_cli_parse_args=True)  # type: ignore[call-arg]
    except SettingsError as error:
        problem, unknown, typed = str(error).partition("unrecognized arguments:")
        shown = re.sub(r"(?<==)\S+|(?<= )[^-\s]\S*", "...", typed)  # it may be a secret
        _exit(2, f"{problem}{unknown}{shown} (see --help)")
    except ValidationError as error:
        problems = (
            ": ".join([*map(flag_for, map(str, e["loc"])), e["msg"].removeprefix("Value error, ")])
            for e in error.errors()
        )
        _exit(2, f"{'; '.join(problems)} (see --help)")
    # Huge pages for torch's large CPU tensors, which otherwise spend seconds in page faults.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    logs.configure(settings.log_format, settings.log_level)
    try:
        if settings.check:
            read_access(settings)
            _check(settings)
        else:
            uvloop.run(serve(partial(_new_loader, settings), settings))
    except Exception as error:
        log.debug("the cause of the exit", exc_info=True)
        message = logs.describe_error(error)
        if settings.log_format == "json":
            log.critical("%s", message)
        _exit(1, None if settings.log_format == "json" else message)
    except KeyboardInterrupt:
        _exit(130)
    _exit(0)


def _new_loader(settings: Settings) -> Loader:
    # torch takes seconds to import: let the probes answer first.
    from pi0_server.policies.loading import CheckpointLoader

    return CheckpointLoader(settings.device)


def _check(settings: Settings) -> None:
    from pi0_server.catalog.check import check_policies
    from pi0_server.policies.report import check_checkpoint

    if settings.policies:
        check_policies(read_entries(settings))
    else:
        print(check_checkpoint(settings).text)


def _exit(status: int, message: str | None = None) -> NoReturn:
    if message:
        print(f"pi0-serve: error: {message}", file=sys.stderr, flush=True)
    sys.stdout.flush()
    os._exit(status)  # the engine's thread cannot be interrupted, and may be compiling for minutes
