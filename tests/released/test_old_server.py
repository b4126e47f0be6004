"""The server of release 0.2.0: what it saved and served, and a fleet that is upgraded from it."""

import json
import os
import subprocess
import sys

import numpy as np

from pi0_server.access.access import read_access
from pi0_server.settings import Settings
from testkit import reference
from testkit.keys import write_keys
from testkit.server_process import ServerProcess

SAVED = reference.DATA / "saved_format_1"
PRINT_DEFAULTS = """
import dataclasses, json
from pi0_model.recipe import Recipe
from pi0_model.training.parameters import Lora
from pi0_model.training.trainer import Options
from pi0_server.settings import Settings

flags = {name: f for name, f in Settings.model_fields.items() if name != "checkpoint"}
print(json.dumps({f"--{name}": repr(field.default) for name, field in flags.items()} | {
    f"{each.__name__}.{field.name}": repr(getattr(each, field.name, "required"))
    for each in (Recipe, Options, Lora) for field in dataclasses.fields(each)
}))
"""


def test_no_default_has_changed(released, old_program, new_program):
    """One that does needs an upgrade step in the changelog, and then an exception here."""
    command = [sys.executable, "-c", PRINT_DEFAULTS]
    runs = [
        subprocess.Popen(command, env=os.environ | version, stdout=subprocess.PIPE)
        for version in (released, {})
    ]
    old, new = (json.loads(run.communicate(timeout=120)[0]) for run in runs)
    old, new = old | old_program("defaults"), new | new_program("defaults")
    assert len(old) > 80 and {name: new.get(name) for name in old} == old


def test_a_fleet_is_upgraded_in_any_order_and_gets_the_same_actions(
    released, old_program, new_program, serve, tmp_path
):
    guards, credentials = write_keys(tmp_path)
    (recipe := tmp_path / "recipe.json").write_text('{"format_version": 1, "num_steps": 3}')
    served = {"checkpoint": str(SAVED), "recipe": str(recipe)}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in (served | guards).items()]
    access, robots = read_access(Settings(**served, **guards)), (old_program, new_program)
    with ServerProcess(*flags, "--device=cpu", "--drain-seconds=600", env=released) as old:
        with serve(access=access, **served) as new:
            chunks = [
                robot("infer", server.address, **credentials)
                for robot in robots
                for server in (old, new)
            ]
            port = int(new.address.rpartition(":")[2])
        expected, *others = np.concatenate(chunks)
        assert all(reference.relative_error(actions, expected) < 1e-5 for actions in others)

        for robot in robots:  # they reserve nothing, so a slow machine admits both
            robot("start", old.address, new.address, stop_and_wait=True, **credentials)
            assert robot("move", 10)["address"] == old.address
        with serve(port=port, access=access, **served):
            old.process.terminate()
            old.wait_for("draining")
            for robot in robots:  # its fingerprint is another, so not in mid-episode
                assert robot("move", 60)["address"] == old.address
                robot("reset")
                assert robot("move", 10)["address"] == new.address
            assert old.process.wait(60) == 0
