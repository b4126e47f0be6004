"""Every Python sample runs. What it imports says where.

`make check-floor` runs the robot's samples again, on the oldest supported dependencies.
"""

import itertools
import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from pi0_demo import demonstrations
from pi0_model.checkpoint.load import open_checkpoint
from pi0_server.access.access import Access, read_access
from pi0_server.settings import Settings
from testkit import modelled, reference
from testkit.keys import SERVER_SETTINGS
from tests.client.test_install import CLIENT_PYTHON
from tests.docs import robot
from tests.docs.pages import ADDRESS, samples_in
from tests.server.endpoints.test_openpi_port import DROID


def importing(package):
    return [sample for sample in samples_in("python") if f"from {package}" in sample.text]


MODEL, OPENPI = importing("pi0_model"), importing("openpi_client")
ROBOT = [sample for sample in samples_in("python") if sample not in MODEL + OPENPI]


def actions_sent(python, kind, code):
    script = f"{Path(robot.__file__).read_text()}\nrobot = {kind}()\n{code}\nprint(robot.sent)"
    result = subprocess.run([python, "-c", script], capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    return np.array(json.loads(result.stdout.splitlines()[-1]))


def run_on_a_robot(sample, server):
    assert ADDRESS.search(sample.text), "a robot's sample must name its server as HOST:PORT"
    python = sys.executable if "record=" in sample.text else CLIENT_PYTHON  # that needs an extra
    code = f"from pi0_client import *\n{ADDRESS.sub(server.address, sample.text)}"
    if not re.search(r"robot\.send", code):  # it only makes a Controller, which must then work
        code += (
            "\nwhile (action := policy.step(robot.frames(), robot.joints(), 'go')) is None:"
            "\n    policy.wait(30)"
            "\nrobot.send(action)"
        )
    return actions_sent(python, "Robot", code)


@pytest.mark.parametrize("sample", ROBOT, ids=str)
def test_a_robots_sample_moves_it(sample, serve, named_policy, readers_folder):
    access = Access()
    if "Credentials(" in sample.text:
        access = read_access(Settings(checkpoint="given", **SERVER_SETTINGS))
    with serve(named_policy, access=access, policy_name="fold") as server:
        sent = run_on_a_robot(sample, server)
    assert sent.shape[1:] == (len(robot.JOINTS),) and np.isfinite(sent).all()


@pytest.mark.parametrize("sample", [s for s in ROBOT if "send_action" in s.text], ids=str)
def test_a_lerobot_robots_sample_moves_each_joint_by_its_name(sample, serve):
    policy = modelled.modelled_policy({1: 0.0}, still=True, action_names=robot.JOINTS)
    with serve(policy, policy_name="fold") as server:
        assert run_on_a_robot(sample, server)[-1].tolist() == [i / 16 for i in range(14)]


@pytest.mark.parametrize("sample", OPENPI, ids=str)
def test_a_sample_for_openpis_client_moves_a_robot(sample, serve, make_policy):
    with serve(make_policy(DROID, reference.AS_UPSTREAM), policy_name="fold") as server:
        port = server.openpi_url.rpartition(":")[2]
        code = ADDRESS.sub(f"127.0.0.1:{port}", sample.text)
        code = re.sub(r'"[\w.-]+", 8000', f'"127.0.0.1", {port}', code)
        assert port in code, "name the server as HOST:PORT, or by its host and 8000"
        assert actions_sent(CLIENT_PYTHON, "Droid", code).shape == (30, 8)


@pytest.mark.parametrize("sample", MODEL, ids=str)
def test_a_sample_for_the_model_runs(sample, readers_folder):
    checkpoint, device, dtype = open_checkpoint("demo"), torch.device("cpu"), torch.float32
    readers_own = {
        **dict.fromkeys(("checkpoint", "base_checkpoint", "tuned_checkpoint"), checkpoint),
        "model": checkpoint.load_model(device, dtype)[0],
        "recipe": checkpoint.recipe,
        "device": device,
        "dtype": dtype,
        "batches": itertools.islice(demonstrations.batches(4, 50), 2),
        "in_slice": lambda work, seconds: work(),
    }
    exec(compile(sample.text, str(sample), "exec"), readers_own)
    for folder in re.findall(r'save_checkpoint\("(.*?)"', sample.text):
        assert open_checkpoint(folder).recipe == checkpoint.recipe
