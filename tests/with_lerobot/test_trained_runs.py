"""The main job: what `lerobot-train` wrote is served, and gives LeRobot's actions.

Raising the pin in requirements/lerobot.txt shows here what a new release breaks.
"""

import numpy as np
import pytest
import torch

from pi0_client import PolicyClient
from pi0_model.transforms.action_tokens import UNUSED
from pi0_server.settings import Settings
from testkit import reference
from testkit.loading import load_policy
from testkit.server_process import ServerProcess, http_get


def dataset_frames(runs, recording):
    recorded = np.load(runs / f"{recording}.npz")
    for i, prompt in enumerate(recorded["prompt"].tolist()):
        expected = {key: values[i] for key, values in recorded.items()}
        images = {key: frame for key, frame in expected.items() if "images" in key}
        yield reference.Case(recording, images, expected["state"], prompt, None, expected)


def errors_from(address, cases):
    with PolicyClient(address) as client:
        return [c.error(client.infer(**c.observation, noise=c.noise).actions) for c in cases]


def test_a_run_folder_is_served_with_no_other_flag_on_the_devices_own_path(runs):
    with ServerProcess("--checkpoint", runs / "pi05_averaged") as server:
        errors = errors_from(
            server.address, dataset_frames(runs, "pi05_averaged.pretrained_model_ema")
        )
        with PolicyClient(server.address) as client:
            described = client.describe()
        assert "\npi0_engine_fallback 0" in http_get(f"{server.http}/metrics")[1]
    assert ("cuda" in described.engine) == torch.cuda.is_available()
    assert (described.control_hz, described.state_names[0]) == (30, "pan.pos")  # the dataset's
    assert max(errors) < reference.TOLERANCE["bfloat16"]


@pytest.mark.parametrize(
    ("source", "recording"),
    [
        ("pi0", "pi0.pretrained_model"),
        ("pi0_lora", "pi0_lora.pretrained_model"),
        ("pi0_bfloat16", "pi0_bfloat16.pretrained_model"),
        ("pi05_relative", "pi05_relative.pretrained_model"),
        ("shards", "pi05_relative.pretrained_model"),
        ("pi05_averaged", "pi05_averaged.pretrained_model_ema"),
        ("pi05_averaged/checkpoints/last/pretrained_model", "pi05_averaged.pretrained_model"),
    ],
)
def test_each_kind_gives_lerobots_actions(runs, serve, caplog, source, recording):
    policy = load_policy(Settings(checkpoint=str(runs / source), device="cpu", dtype="float32"))
    assert "unknown setting" not in caplog.text
    with serve(policy) as server:
        errors = errors_from(server.address, dataset_frames(runs, recording))
    print(errors)
    assert max(errors) < reference.TOLERANCE["bfloat16" if "bfloat16" in source else "float32"]


def test_the_runs_are_of_the_kinds_that_they_claim(runs):
    live, averaged = (
        next(dataset_frames(runs, f"pi05_averaged.pretrained_model{end}")) for end in ("", "_ema")
    )
    assert live.error(averaged.expected["actions"]) > 2 * reference.TOLERANCE["bfloat16"]
    assert len(list(runs.glob("shards/model-*.safetensors"))) > 1


def test_pi0_fast_writes_lerobots_tokens(runs):
    policy = load_policy(Settings(checkpoint=str(runs / "pi0_fast"), device="cpu", dtype="float32"))
    for case in dataset_frames(runs, "pi0_fast.pretrained_model"):
        (generated,) = policy.engine.run([case.prepare(policy.transforms)]).actions
        assert generated[generated != UNUSED].tolist() == case.expected["generated"].tolist()
