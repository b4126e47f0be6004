"""Every command in a shell sample goes through its real parser, and runs if that is harmless.

One for a program that `Checks` does not know fails. `make test-lerobot` checks LeRobot's.
"""

import argparse
import ast
import dataclasses
import importlib
import importlib.metadata
import inspect
import os
import re
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import pytest

import pi0_demo.__main__
from pi0_client import Controller
from pi0_client.commands import ctl, load
from pi0_client.settings import RobotSettings
from pi0_model.checkpoint.sources.locate import DEMO
from pi0_server.access.access import read_access
from pi0_server.policies.report import check_checkpoint
from pi0_server.policies.settings import OF_ONE_CHECKPOINT
from pi0_server.settings import Settings
from pi0_server.slips import find_slips
from testkit import reference
from testkit.waiting import wait_until
from tests.deployment.tools import run
from tests.docs.pages import ADDRESS, ROOT, Sample, samples_in
from tests.docs.parsing import parse_only
from tests.docs.shell import read_commands

# They change the machine, or only print. bash has checked their syntax.
OF_THE_SYSTEM = {
    *(".", "cat", "curl", "export", "git", "grep", "install", "journalctl", "printf"),
    *("systemctl", "umask", "useradd"),
}
OF_LEROBOT = ("pi0-check", "lerobot-")


class Checks:
    """A method for each program. It gets the words after the program's name."""

    def __init__(self, command, request, is_local=True):
        self.command, self.request, self.is_local = command, request, is_local
        self.folder = ROOT / command.folder

    def check(self):
        program, words = self.command.program, self.command.words[1:]
        assert self.folder.is_dir()
        if program.startswith(OF_LEROBOT):
            self.in_lerobot(program, words)
        elif program not in OF_THE_SYSTEM:
            method = "check_" + re.sub(r"^python.*", "python", program).replace("-", "_")
            assert hasattr(self, method), f"nothing checks {program}"
            getattr(self, method)(words)

    def in_a_container(self, words):
        Checks(dataclasses.replace(self.command, words=words), self.request, False).check()

    def in_lerobot(self, program, words):
        if not (python := os.environ.get("LEROBOT_PYTHON")):
            pytest.skip("needs LeRobot: run `make test-lerobot`, or set LEROBOT_PYTHON")
        command = [python, "-m", "tests.docs.parsing", program, *words]
        subprocess.run(command, cwd=ROOT, check=True, timeout=300)

    def check_pi0_serve(self, words):
        """As with --check, and with a checkpoint of ours in the place of the reader's."""
        assert not find_slips(words, self.command.variables)
        for name, value in self.command.variables.items():
            self.request.getfixturevalue("monkeypatch").setenv(name, value)
        settings = Settings(_cli_parse_args=words)
        read_access(settings)
        stand_in = dict.fromkeys(OF_ONE_CHECKPOINT) | {"checkpoint": str(DEMO)}
        if (name := f"openpi_{settings.config}") in reference.OPENPI:
            stand_in |= reference.extras(name) | {"checkpoint": str(reference.checkpoint(name))}
        elif settings.config:
            assert f'"{settings.config}"' in (DEMO.parent / "openpi/presets.json").read_text()
        check_checkpoint(settings.model_copy(update=stand_in))

    def check_pi0_demo(self, words):
        """tests/demo runs it."""
        parse_only(pi0_demo.__main__.main, words)

    def check_pi0_load(self, words):
        if not parse_only(load.main, words).search:  # a search takes minutes
            self.against_a_server(load, [*words, "--seconds", "0.2", "--robots", "2"])

    def check_pi0_ctl(self, words):
        if parse_only(ctl.main, words).command != "replay":  # which needs the reader's recording
            self.against_a_server(ctl, words)

    def against_a_server(self, module, words):
        if not self.is_local:
            return
        serve, policy = map(self.request.getfixturevalue, ("serve", "named_policy"))
        access = read_access(Settings(checkpoint="given"))
        with (
            serve(policy, access=access, policy_name="fold") as server,
            Controller(server.address, name="left-arm", stop_and_wait=True) as robot,
        ):
            wait_until(lambda: robot.description)
            words = [ADDRESS.sub(server.address, word) for word in words]
            assert set(parse_only(module.main, words).addresses) == {server.address}
            command = [sys.executable, "-m", module.__name__, *words]
            printed = subprocess.check_output(command, text=True, timeout=120)
        if (sample := self.command.sample).language == "console":
            assert printed.splitlines()[0].split() == sample.text.splitlines()[1].split()

    def check_python(self, words):
        flag, name, *words = words
        assert flag == "-m"
        if name == "venv":
            return
        module = importlib.import_module(name)
        if hasattr(module, "__path__"):
            module = importlib.import_module(f"{name}.__main__")
        source = inspect.getsource(module)
        if hasattr(module, "parse_arguments"):
            self.request.getfixturevalue("monkeypatch").setattr(sys, "argv", [name, *words])
            module.parse_arguments()
        elif getattr(module, "argparse", None) is argparse:
            parse_only(module.main, words)
        else:  # a benchmark with no parser takes the names of its parts, or a number
            assert "sys.argv" in source or not words
            assert all(word.isdecimal() or f"def {word}(" in source for word in words)

    def check_make(self, words):
        run("make", "--dry-run", *words, cwd=self.folder)

    def check_pip(self, words):
        """Nothing is installed: each project and extra must exist."""
        assert words[0] == "install"
        offered = importlib.metadata.metadata("pi0-serve").get_all("Provides-Extra")
        for word in words[1:]:
            project, _, extras = word.partition("[")
            assert set(re.findall(r"\w+", extras.partition("]")[0])) <= set(offered)
            if project.startswith("."):
                assert (self.folder / project / "pyproject.toml").exists()

    def check_openssl(self, words):
        assert not any(word.startswith("/") and "=" not in word for word in words)
        run("openssl", *words)

    def check_cp(self, words):
        assert (self.folder / words[0]).exists()

    def check_helm(self, words):
        """An upgrade that keeps its values starts from the last ones above it on the page."""
        (verb, *words), sample = words, self.command.sample
        assert verb in ("install", "upgrade", "template")
        if "--reuse-values" in words:
            above = [
                s for s in samples_in("yaml") if s.page == sample.page and s.line < sample.line
            ]
            (values := Path("values.yaml").resolve()).write_text(above[-1].text, "utf-8")
            words[words.index("--reuse-values")] = f"--values={values}"
        run("helm", "template", *words, cwd=self.folder)

    def check_kubectl(self, words):
        assert words[0] in ("exec", "logs")
        if "--" in words:
            self.in_a_container(words[words.index("--") + 1 :])

    def check_docker(self, words):
        if words[0] == "build":
            assert (self.folder / words[words.index("-f") + 1]).exists()
            return
        assert words[0] == "compose"
        verb = next(i for i, word in enumerate(words) if word in ("up", "down", "exec", "logs"))
        folder = self.folder if (self.folder / "compose.yaml").exists() else ROOT / "docker"
        options = {"cwd": folder, "env": self.command.variables}
        services = run("docker-compose", *words[1:verb], "config", "--services", **options).split()
        if words[verb] == "exec":
            assert words[verb + 1] in services
            self.in_a_container(words[verb + 2 :])

    def check_colcon(self, words):
        assert (self.folder / words[words.index("--base-paths") + 1] / "package.xml").exists()

    def check_ros2(self, words):
        """The node imports ROS, so its parameters, topics and services are read from its source."""
        package = ROOT / "client/ros2/pi0_ros"
        nodes = list(ast.walk(ast.parse((package / "parameters.py").read_text("utf-8"))))
        parameters = {node.target.id for node in nodes if isinstance(node, ast.AnnAssign)}
        parameters |= {field.name for field in dataclasses.fields(RobotSettings)}
        source = "".join(file.read_text("utf-8") for file in package.glob("*.py"))
        for flag, word in pairwise(words):
            name = word.partition(":=")[0]
            if flag == "-p":
                assert name in parameters
            elif flag == "-r" or word.startswith("/pi0/"):
                assert re.search(rf'"(~/)?{name.removeprefix("/pi0/").split("/")[0]}["/]', source)


def with_mark(command):
    marks = [pytest.mark.lerobot_command] if command.program.startswith(OF_LEROBOT) else []
    return pytest.param(command, marks=marks, id=str(command))


@pytest.mark.parametrize(
    "command",
    [with_mark(each) for sample in samples_in("sh", "console") for each in read_commands(sample)],
)
def test_a_documented_command_is_accepted(command, request, readers_folder):
    Checks(command, request).check()


@pytest.mark.parametrize(
    "line",
    [
        "pi0-serve --checkpoint DIR --max-batches 2",
        "pi0-serve --checkpoint DIR --host 0.0.0.0",
        "pi0-serve --checkpoint DIR --config pi05_driod",
        "pi0-ctl hold gpu:50051",
        "cd docs && pip install .",
        "pip install '.[serve]'",
        "kubectl exec pod -- pi0-load --robots 2",
        "make check",
        "python -m benchmarks.delay link",
        "python -m benchmarks.gpu check",
        "ros2 run pi0_ros policy --ros-args -p rate:=30",
        "pi0-unknown",
    ],
)
def test_a_wrong_command_is_caught(line, request, readers_folder):
    (command,) = read_commands(Sample(ROOT / "README.md", 1, "sh", line))
    with pytest.raises((Exception, SystemExit)):
        Checks(command, request).check()
