"""`lerobot-rollout` and `lerobot-eval`, with `--policy.type=pi0serve`."""

import dataclasses
import json
import threading

import numpy as np
import pytest

from pi0_server.settings import Settings
from testkit import in_lerobot, modelled, reference
from testkit.loading import load_policy

ROVER = (*(f"arm{i}" for i in range(13)), "base.vel")


class StallingEngine(modelled.WaitingEngine):
    """It gives one chunk, and no more until the test ends."""

    def __init__(self):
        super().__init__({1: 0.005})
        self.may_run = threading.Semaphore(1)

    def run(self, items):
        self.may_run.acquire()
        return super().run(items)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("commands")


@pytest.fixture(scope="module")
def ran(lerobot_python, serve, make_policy, folder):
    stalling = StallingEngine()
    rover_policy = modelled.modelled_policy({1: 0.005}, action_names=ROVER)
    aloha_policy = make_policy(recipe=reference.AS_UPSTREAM, max_batch=1)
    with (
        serve(load_policy(Settings(checkpoint="demo", device="cpu", max_batch=1))) as demo,
        serve(dataclasses.replace(rover_policy, engine=stalling)) as rover,
        serve(rover_policy) as healthy_rover,
        serve(aloha_policy, policy_name="aloha") as aloha,
    ):

        def rollout(name, *arguments):
            return in_lerobot.rollout_of_the_demo(demo.address, folder / name, *arguments)

        def drive(robot, server, *flags):
            return [
                *(
                    "lerobot-rollout",
                    "--policy.type=pi0serve",
                    f"--policy.address={server.address}",
                ),
                *(f"--robot.type={robot}", "--task=go", "--duration=60"),
                *("--return_to_initial_position=false", *flags),
            ]

        def evaluate(name, seed, *flags):
            return [
                *("lerobot-eval", "--policy.type=pi0serve", f"--policy.address={aloha.address}"),
                *("--env.type=aloha", "--env.episode_length=3", "--policy.replan_after=2"),
                *("--eval.n_episodes=2", "--eval.batch_size=2", "--eval.use_async_envs=false"),
                '--rename_map={"observation.images.top": "observation.images.cam_high"}',
                '--policy.absent_cameras=["cam_left_wrist", "cam_right_wrist"]',
                *(f"--seed={seed}", f"--output_dir={folder / name}", "--policy.policy=aloha"),
                *flags,
            ]

        in_steps = ("--robot.waits=true", "--policy.stop_and_wait=true", "--policy.seed=0")
        slowly = ("--policy.allow_other_hz=true", "--policy.seed=0")
        commands = {
            "in steps": rollout("steps", 20, 500, *in_steps, *slowly, "--policy.replan_after=25"),
            "moving": rollout("moving", 2, 20, *slowly),
            "rover": drive("rover", rover),
            "rover's episode": drive(
                *("rover", healthy_rover, "--strategy.type=episodic", "--play_sounds=false"),
                *("--strategy.reset_to_initial_position=false", "--dataset.episode_time_s=3"),
                *("--dataset.repo_id=lab/rollout_rover", f"--dataset.root={folder / 'rover'}"),
                *(
                    "--dataset.video=false",
                    "--dataset.push_to_hub=false",
                    "--dataset.reset_time_s=1",
                ),
            ),
            "other joints": drive("rover", demo, "--fps=50"),
            "other rate": drive("backwards_demo", demo, "--fps=30"),
            "too far": drive("backwards_demo", demo, "--fps=50", "--policy.max_step=0.00001"),
            "eval": evaluate("first", 1),
            "eval again": evaluate("again", 1),
            "eval with other noise": evaluate("other", 1, "--policy.seed=2"),
        }
        try:
            return in_lerobot.run(lerobot_python, folder, commands)
        finally:
            stalling.may_run.release(100)


def test_a_robot_with_its_joints_in_reverse_order_does_the_task_and_is_recorded(ran, folder):
    assert ran["in steps"]["returned"] is None
    assert ran["in steps"]["outcomes"].count("SUCCESS") >= 19
    info = json.loads((folder / "steps/meta/info.json").read_text())
    assert info["total_episodes"] == 20 and info["total_frames"] > 1000
    assert info["features"]["action"]["names"] == ["opening.pos", "y.pos", "x.pos"]


def test_a_robot_that_keeps_moving_is_never_starved(ran):
    assert ran["moving"]["returned"] is None
    assert "SUCCESS" in ran["moving"]["outcomes"]
    assert " starved_ticks=0," in ran["moving"]["printed"]


def test_a_base_stops_when_its_actions_run_out(ran):
    assert ran["rover"]["returned"] is None
    *moving, last = ran["rover"]["sent"]
    assert {action["base.vel"] for action in moving} == {0.5}
    assert [action["arm0.pos"] for action in moving[:3]] == [0.5, 1.5, 2.5]
    assert last == moving[-1] | {"base.vel": 0} and ran["rover"]["stopped_while_running"]


def test_a_base_stops_when_its_episode_ends(ran):
    run = ran["rover's episode"]
    assert run["returned"] is None and run["sent"][-1]["base.vel"] == 0
    while_moving = [count for count in run["commands_before_each_look"] if count]
    assert while_moving == list(range(1, len(while_moving) + 1))  # no look without a command


@pytest.mark.parametrize(
    ("command", "cause"),
    [("other joints", "lacks ['x', 'y', 'opening']"), ("other rate", "trained at 50 Hz")],
)
def test_a_mismatch_is_refused_before_the_robot_is_connected(ran, command, cause):
    assert cause in ran[command]["returned"] and "connected" not in ran[command]


def test_the_guards_apply(ran):
    assert "its max_step is 1e-05" in ran["too far"]["returned"]


def test_an_evaluation_repeats_with_its_seed(ran, folder):
    runs = [ran[name] for name in ("eval", "eval again", "eval with other noise")]
    assert [run["returned"] for run in runs] == [None] * 3
    first, again, other = (np.array(run["actions"][0]) for run in runs)
    assert first.shape == (2, 3, 14) and (first[0] != first[1]).any()
    assert (first == again).all() and (first != other).any()
    assert json.loads((folder / "first/eval_info.json").read_text())["overall"]["n_episodes"] == 2
