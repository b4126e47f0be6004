"""These tests run the pinned LeRobot release, which has an environment of its own."""

import os
import subprocess
from pathlib import Path

import pytest

from testkit import reference


@pytest.fixture(scope="session")
def lerobot_python():
    if not (python := os.environ.get("LEROBOT_PYTHON")):
        pytest.skip("needs LeRobot: run `make test-lerobot`, or set LEROBOT_PYTHON")
    return python


@pytest.fixture(scope="session")
def runs(lerobot_python, tmp_path_factory):
    """The folder that train_runs.py fills: a dataset, its runs, and LeRobot's actions for each."""
    folder, script = tmp_path_factory.mktemp("runs"), Path(__file__).with_name("train_runs.py")
    result = subprocess.run(
        [lerobot_python, script, folder, reference.TOKENIZER.parent],
        env=os.environ | {"HF_HOME": str(folder / "huggingface")},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=900,
    )
    assert result.returncode == 0, result.stdout[-5000:]
    return folder
