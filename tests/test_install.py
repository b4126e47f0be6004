"""The robot's side alone. `make check-floor` runs this on the oldest supported dependencies."""

import os
import re
import subprocess
import sys

import numpy as np

from tests import reference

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


def test_the_readme_example_gets_a_chunk(server, case):
    readme = (reference.DATA.parents[1] / "README.md").read_text()
    example = re.search(r"```python\n(.*?)```", readme, re.DOTALL)[1]
    example = example.replace("127.0.0.1:50051", server.address)
    given = "import numpy as np; frame = np.full((480, 640, 3), 90, np.uint8)"
    given += f"; joints = {case.state.tolist()}"
    values = run(f"{given}\n{example}\nprint(*chunk.actions.ravel())").splitlines()[-1].split()
    assert np.isfinite(np.array(values, float).reshape(50, 14)).all()
