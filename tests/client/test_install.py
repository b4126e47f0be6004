"""The robot's side alone. `make check-floor` runs this on the oldest supported dependencies."""

import importlib.metadata
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.docs import robot

CLIENT_PYTHON = os.environ.get("CLIENT_PYTHON", sys.executable)


def run(script):
    result = subprocess.run(
        [CLIENT_PYTHON, "-c", script], capture_output=True, text=True, timeout=120
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_the_base_install_has_four_dependencies():
    base = [each for each in importlib.metadata.requires("pi0-serve") if "extra ==" not in each]
    assert {re.match(r"\w+", each)[0] for each in base} == {"grpcio", "numpy", "pillow", "protobuf"}


def test_the_client_imports_nothing_heavy():
    loaded = set(run("import sys, pi0_client; print(*sys.modules)").split())
    assert not loaded & {"torch", "pi0_model", "pi0_server", "pydantic", "PIL"}


def test_many_observations_with_matrices(server):
    script = f"""{Path(robot.__file__).read_text()}
from pi0_client import Observation, PolicyClient

robot = Robot()
noise = np.linspace(-1, 1, 50 * 32).reshape(50, 32)
with PolicyClient("{server.address}") as client:
    alone = client.infer(robot.frames(), robot.joints(), "go", noise=noise)
    many = client.infer_many([Observation(robot.frames(), robot.joints(), "go", noise)] * 3)
print(*(np.allclose(chunk.actions, alone.actions, atol=1e-3) for chunk in many))
"""
    assert run(script) == "True True True\n"


@pytest.mark.parametrize(
    "module", ["pi0_client.commands.load", "pi0_client.commands.ctl", "pi0_demo"]
)
def test_each_command_gives_its_version(module):
    printed = subprocess.check_output([sys.executable, "-m", module, "--version"], text=True)
    assert printed.split()[1:] == [importlib.metadata.version("pi0-serve")]
