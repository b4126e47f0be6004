"""Release 0.2.0 runs in processes of its own, from a copy, so no git history is needed."""

import contextlib
import json
import os
import subprocess
import sys
import zipfile

import pytest

from testkit import reference

ROOT = reference.DATA.parents[1]


class Program:
    """robot.py in a process, with one version's client."""

    def __init__(self, environment):
        self._process = subprocess.Popen(
            [sys.executable, "-m", "tests.released.robot"],
            cwd=ROOT,
            env=os.environ | environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def __call__(self, function, *arguments, **options):
        print(json.dumps([function, arguments, options]), file=self._process.stdin, flush=True)
        answer = self._process.stdout.readline()
        assert answer, f"{function} failed; see its standard error"
        return json.loads(answer)

    def close(self):
        self._process.kill()
        self._process.communicate()


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    """The environment in which `pi0_client`, `pi0_server` and the rest are the release's."""
    folder = tmp_path_factory.mktemp("release")
    with zipfile.ZipFile(reference.DATA / "release_0.2.0.zip") as archive:
        archive.extractall(folder)
    return {"PYTHONPATH": str(folder)}


@pytest.fixture
def old_program(released):
    with contextlib.closing(Program(released)) as program:
        assert program("where").startswith(released["PYTHONPATH"])
        yield program


@pytest.fixture
def new_program():
    with contextlib.closing(Program({})) as program:
        yield program
