import shutil

import pytest

from pi0_model.checkpoint.sources.locate import DEMO
from testkit.keys import write_keys
from tests.docs.robot import JOINTS


@pytest.fixture(scope="session")
def named_policy(make_policy):
    """A real model, for the cameras and joints of robot.py."""
    return make_policy(recipe={"state_names": JOINTS, "action_names": JOINTS, "num_steps": 2})


@pytest.fixture
def readers_folder(tmp_path, monkeypatch):
    """The working directory, with the files that the pages take a reader to have."""
    monkeypatch.chdir(tmp_path)
    write_keys(tmp_path)
    shutil.copytree(DEMO, tmp_path / "lab/base")
    return tmp_path
