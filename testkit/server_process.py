"""A real `pi0-serve` process on free loopback ports."""

import os
import queue
import re
import subprocess
import sys
import threading
import urllib.error
import urllib.request
from pathlib import Path

COMMAND = (sys.executable, "-m", "pi0_server")


def http_get(url):
    try:
        with urllib.request.urlopen(url, timeout=10) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


class ServerProcess:
    def __init__(self, *flags, env=None, echo=False, command=COMMAND):
        self.process = subprocess.Popen(
            [*command, "--port", "0", "--metrics-port", "0", *map(str, flags)],
            env=os.environ | (env or {}),
            stderr=subprocess.PIPE,
            text=True,
        )
        self.log = ""
        self._lines = queue.SimpleQueue()
        threading.Thread(target=self._follow, args=[echo], daemon=True).start()
        self.address, self.http = self.wait_for(r"listening on (\S+), .* at ([^\s\"]+)").groups()

    @property
    def metrics_url(self):
        return self.http

    def wait_for(self, pattern, timeout=600):
        while not (match := re.search(pattern, self.log)):
            if self._lines.get(timeout=timeout) is None:
                raise RuntimeError(f"the server ended before {pattern!r}:\n{self.log}")
        return match

    def peak_memory_gib(self):
        return peak_memory_gib(self.process.pid)

    def status(self, field):
        return process_status(self.process.pid, field)

    def __enter__(self):
        try:
            self.wait_for("ready on")
        except BaseException:
            self.process.kill()
            raise
        return self

    def __exit__(self, *_):
        self.process.terminate()
        try:
            self.process.wait(30)
        finally:
            self.process.kill()

    def _follow(self, echo):
        for line in self.process.stderr:
            self.log += line
            self._lines.put(line)
            if echo:
                print(f"server: {line}", end="", file=sys.stderr)
        self.process.stderr.close()
        self._lines.put(None)


def peak_memory_gib(pid):
    return process_status(pid, "VmHWM") / 2**20


def process_status(pid, field):
    """A number from /proc. Sizes are in KiB."""
    return int(re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1])
