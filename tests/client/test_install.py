"""The robot's side alone. `make check-floor` runs this on the oldest supported dependencies."""

import importlib.metadata
import os
import re
import subprocess
import sys

import numpy as np
import pytest

from testkit import modelled, reference

CLIENT_PYTHON = os.environ.get("CLIENT_PYTHON", sys.executable)


def run(script):
    result = subprocess.run(
        [CLIENT_PYTHON, "-c", script], capture_output=True, text=True, timeout=120
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_the_client_imports_nothing_heavy():
    loaded = set(run("import sys, pi0_client; print(*sys.modules)").split())
    assert not loaded & {"torch", "pi0_model", "pi0_server", "pydantic", "PIL"}


ROBOT = """
import numpy as np

class Robot:
    sent = []
    def is_running(self): return len(self.sent) < 30
    def frames(self): return {c: np.full((480, 640, 3), 90, np.uint8) for c in CAMERAS}
    def joints(self): return [0.25] * 14
    def hold(self): pass
    def send(self, action): self.sent.append(action)

CAMERAS, robot = ("cam_high", "cam_left_wrist", "cam_right_wrist"), Robot()
"""
PAGES = [reference.DATA.parents[1] / name for name in ("README.md", "docs/client.md")]
EXAMPLES = [
    code
    for page in PAGES
    for code in re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.S)
]


@pytest.mark.parametrize("index", range(len(EXAMPLES)))
def test_the_documented_examples_move_a_robot(server, index):
    example = EXAMPLES[index].replace("127.0.0.1:50051", server.address)
    values = run(f"{ROBOT}\n{example}\nprint(*robot.sent[-1])").splitlines()[-1].split()
    assert np.isfinite(np.array(values, float).reshape(14)).all()


LEROBOT_ROBOT = """
class Follower(Robot):
    action_features = dict.fromkeys((f"joint{i}.pos" for i in reversed(range(14))), float)
    observation_features = action_features | dict.fromkeys(CAMERAS, (480, 640, 3))
    is_connected = property(Robot.is_running)
    def get_observation(self): return self.frames() | {f"joint{i}.pos": i / 16 for i in range(14)}
    def send_action(self, action): self.send(action)

robot = Follower()
"""


def test_the_documented_lerobot_loop_moves_each_joint_by_its_name(serve):
    page = (reference.DATA.parents[1] / "docs/from-lerobot.md").read_text("utf-8")
    loop = re.search(r"```python\n(.*?)```", page, re.S)[1]
    names = tuple(f"joint{i}.pos" for i in range(14))
    with serve(modelled.modelled_policy({1: 0.0}, action_names=names)) as server:
        loop = loop.replace("127.0.0.1:50051", server.address)
        assert run(f"{ROBOT}{LEROBOT_ROBOT}{loop}print(robot.sent[-1]['joint4.pos'])") == "0.25\n"


def test_many_observations_with_matrices(server):
    script = f"""{ROBOT}
from pi0_client import Observation, PolicyClient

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
