"""The built-in policy really does its task, and `pi0-demo` shows it."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from pi0_client.commands.relay import Faults
from pi0_demo import demonstrations, train
from pi0_demo.cameras import photograph
from pi0_demo.world import TRAY_CENTRE, WALL_CENTRE, Outcome, World
from pi0_model.checkpoint.load import open_checkpoint
from pi0_model.checkpoint.sources.locate import DEMO, find_checkpoint
from testkit import reference
from testkit.lockstep import Lockstep, blank_cameras, other_colour

SEEDS = range(5000, 5040)


def test_the_script_succeeds_and_takes_both_sides_of_the_wall():
    world, sides = World.start(range(200)), np.zeros(200)
    script = demonstrations.Script.draw(200, np.random.default_rng(0))
    while world.running.any():
        world.step(script.act(world))
        passing = (sides == 0) & (world.gripper[:, 1] > WALL_CENTRE[1])
        sides[passing] = np.sign(world.gripper[passing, 0] - WALL_CENTRE[0])
    assert (world.outcome == Outcome.SUCCESS).all() and abs(sides.mean()) < 0.2


@pytest.mark.parametrize(
    ("act", "outcome"),
    [
        (lambda world: world.state, Outcome.TOO_LATE),
        (lambda world: np.array([[TRAY_CENTRE[0], 1, 1]]), Outcome.HIT_THE_WALL),
    ],
)
def test_the_task_can_be_failed(act, outcome):
    world = World.start([0])
    while world.running.all():
        world.step(act(world))
    assert world.outcome == outcome


@pytest.fixture(scope="module")
def shipped():
    return Lockstep()


def test_it_succeeds_by_reading_the_prompt_and_the_cameras(shipped):
    assert shipped.run(SEEDS).success.mean() >= 0.95
    assert (shipped.run(SEEDS, prompt=other_colour).outcomes == Outcome.WRONG_PUCK).mean() >= 0.9
    assert shipped.run(SEEDS, cameras=blank_cameras).success.mean() < 1 / 3


def test_real_time_chunking_keeps_it_smooth_and_successful_at_200_ms(shipped):
    plain = Lockstep(rtc_mode="off").run(SEEDS, 200)
    assert plain.boundary_step < 0.05
    for episodes in (shipped.run(SEEDS, 200), Lockstep(rtc_mode="trained").run(SEEDS, 200)):
        assert episodes.success.mean() >= 0.95
        assert episodes.boundary_jerk.mean() < plain.boundary_jerk.mean() / 2


@pytest.mark.parametrize("latest", [0.4, 1.0])
def test_late_chunks_cause_no_jump(shipped, latest):
    episodes = shipped.run(SEEDS, faults=Faults(late_share=0.2, late_by=(0.3, latest)))
    assert episodes.boundary_step < 0.05 and episodes.dropped_share > 0
    assert episodes.success.mean() >= 0.95 and not episodes.refusals


def test_a_camera_that_freezes_stops_the_robot(shipped):
    seen = {}

    def freezing(world):
        frames = photograph(world)
        seen.update(frames if world.ticks[0] < 30 else {"top": frames["top"]})
        return seen

    episodes = shipped.run(SEEDS[:1], cameras=freezing)
    assert "['wrist'] have frozen" in episodes.refusals[0]
    assert episodes.outcomes.tolist() == [Outcome.TOO_LATE]


def test_the_shipped_checkpoint_is_small_and_is_what_the_trainer_describes():
    checkpoint = open_checkpoint("demo")
    assert sum(file.stat().st_size for file in DEMO.iterdir()) < 4e6
    assert checkpoint.sizes == train.make_sizes(checkpoint.tokenizer.vocabulary)
    assert checkpoint.recipe == train.make_recipe()


def test_a_users_own_folder_named_demo_is_not_shadowed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "demo").mkdir()
    assert find_checkpoint("demo") == DEMO
    shutil.copytree(reference.checkpoint("lerobot_pi0"), tmp_path / "demo", dirs_exist_ok=True)
    assert find_checkpoint("demo").resolve() == tmp_path / "demo"


def test_the_command_drives_a_fleet_through_a_real_server(tmp_path):
    command = [sys.executable, "-m", "pi0_demo", "--robots", "3", "--episodes", "6", "--json"]
    stray = os.environ | {"PI0_RECIPE": "meant for another server"}
    result = subprocess.run(
        command, cwd=tmp_path, env=stray, capture_output=True, text=True, timeout=300
    )
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    assert report["episodes"] == sum(report["outcomes"].values()) == 6
    assert report["success_rate"] >= 0.5 and "episode 6 of 6" in result.stderr
    assert Image.open(tmp_path / report["gif"]).n_frames > 20
