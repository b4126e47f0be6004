"""Real programs, on loopback. `.ci/install-tools` installs them."""

import contextlib
import os
import re
import shutil
import socket
import subprocess

import pytest

from testkit import reference

ROOT = reference.DATA.parents[1]
CHART = ROOT / "helm/pi0-serve"


def program(name):
    found = shutil.which(name, path=f"{ROOT / '.tools/bin'}{os.pathsep}{os.environ['PATH']}")
    if not found:
        give_up = pytest.fail if os.environ.get("REQUIRE_TOOLS") else pytest.skip
        give_up(f"{name} is not installed; see .ci/install-tools")
    return found


def run(name, *arguments, **options):
    command = [program(name), *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, **options)
    if result.returncode:
        raise RuntimeError(f"{name} failed: {result.stdout}{result.stderr}")
    return result.stdout


@contextlib.contextmanager
def running(name, *arguments, folder):
    with (folder / f"{name}.log").open("w") as log:
        process = subprocess.Popen(
            [program(name), *map(str, arguments)], stdout=log, stderr=log, cwd=folder
        )
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def nginx_flags(block, folder):
    """For a configuration of one `server` block, with all of nginx's files in `folder`."""
    scratch = "".join(
        f"{kind}_temp_path .;" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    )
    user = "user root;" if os.getuid() == 0 else ""  # its default group may not exist
    (folder / "nginx.conf").write_text(
        f"{user} daemon off; master_process off; pid nginx.pid; events {{}} "
        f"http {{ access_log off; {scratch} {block} }}"
    )
    return "-p", folder, "-c", "nginx.conf", "-e", "stderr"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def with_variables(query, span="24h"):
    """A dashboard's query as Grafana sends it, with All chosen for every variable."""
    query = query.replace("$__range", span).replace("$__rate_interval", "1m")
    return re.sub(r"\$(namespace|job|instance|policy)\b", ".*", query)
