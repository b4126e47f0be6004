"""`pi0-serve`, the demo and the benchmarks' rehearsal, as processes."""

import re
import subprocess

import pytest

from pi0_client import PolicyClient
from pi0_model.errors import SetupError
from pi0_server.catalog.check import check_policies
from pi0_server.catalog.file import read_policies
from pi0_server.policies.settings import PolicySettings
from testkit import reference
from testkit.policies_file import with_canary
from testkit.server_process import COMMAND, ServerProcess

PI0 = ("--checkpoint", reference.checkpoint("lerobot_pi0"), "--tokenizer", reference.TOKENIZER)
ROOT = reference.DATA.parents[1]


def run(*command):
    return subprocess.run(command, capture_output=True, text=True, timeout=300, cwd=ROOT)


def test_settings_logs_and_a_clean_stop_whatever_transformers_is_installed(tmp_path, case):
    (tmp_path / "transformers.py").write_text("raise SystemExit('transformers was imported')")
    (tmp_path / "recipe.json").write_text('{"rope_frequencies": "exact"}')
    env = {
        "PYTHONPATH": str(tmp_path),
        "PI0_CHECKPOINT": str(reference.checkpoint("lerobot_pi0")),
        "PI0_TOKENIZER": str(reference.DATA / "tokenizer" / "hf" / "tokenizer.json"),
        "PI0_RECIPE": str(tmp_path / "recipe.json"),
        "PI0_COMPILE": "true",
        "PI0_DEVICE": "cpu",
    }
    with ServerProcess("--no-compile", env=env) as server, PolicyClient(server.address) as client:
        assert client.describe().engine.startswith("eager")
        assert case.error(client.infer(**case.observation, noise=case.noise).actions) < 1e-4
    assert server.process.returncode == 0
    assert "loading weights: 100%" in server.log and "warming up" in server.log


def test_check_leads_with_the_robots_side_and_prints_the_served_fingerprint(make_policy):
    result = run(*COMMAND, *PI0, "--check", "--num-steps", "4", "--fp8")
    assert result.returncode == 0
    sent, returned, assumed, known, files = (
        [" ".join(line.split()) for line in section.splitlines()]
        for section in result.stdout.split("\n\n")
    )
    assert "state 14 values in the training data's units" in sent
    assert returned[1].startswith("actions 50 steps of 14 values")
    assert "vision_heads 16 (assumed)" in assumed
    assert {"action_horizon 50 (read from config.json)", "num_steps 4 (set by --num-steps)"} < {
        *known
    }
    assert f"fingerprint {make_policy(num_steps=4).fingerprint}-fp8" in files
    assert not re.search("max_decoding_steps|state_in_prompt|robot_conversion", result.stdout)


def assert_one_message(result, cause):
    assert result.returncode != 0
    assert "Traceback" not in result.stderr
    (message,) = (
        line for line in result.stderr.splitlines() if line.startswith("pi0-serve: error:")
    )
    assert cause in message


def test_check_covers_every_policy_and_canary(policies):
    policies.write(fold="./absent", reach=with_canary("demo", "demo", 0.1))
    result = run(*COMMAND, "--policies", policies.path, "--check")
    titles = re.findall("== (.*) ==", result.stdout)
    assert titles == ["the policy 'reach'", "the canary of 'reach' (10% of robots)"]
    assert_one_message(result, f"the policy 'fold': the checkpoint '{policies.path.parent}/absent'")


def test_check_flags_a_canary_that_would_get_no_robots(policies):
    policies.path.with_name("faster.json").write_text('{"control_hz": 90}')
    canary = {"checkpoint": "demo", "recipe": "faster.json", "share": 0.1}
    entries = read_policies(
        policies.write(reach={"checkpoint": "demo", "canary": canary}), PolicySettings()
    )
    with pytest.raises(SetupError, match="differs from that policy in control_hz"):
        check_policies(entries)


def test_version():
    assert re.fullmatch(r"pi0-serve \d+\.\d+\S*\n", run(*COMMAND, "--version").stdout)


def test_a_bad_checkpoint_gets_one_message(editable):
    copy = editable()
    with copy.tensors() as tensors:
        del tensors["model.action_out_proj.bias"]
    result = run(*COMMAND, "--checkpoint", copy.folder, "--port", "0", "--metrics-port", "0")
    assert_one_message(result, "missing tensor action_out_proj.bias")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ((), "--checkpoint"),
        (("--policies", "a.json", "--recipe", "r"), "--recipe can be given only in that file"),
        (("--policies", "absent.json"), "absent.json: No such file"),
        ((*PI0, "--port", "http"), "--port"),
        ((*PI0, "--token-file", ""), "--token-file is empty"),
        ((*PI0, "--dtype", "float16"), "--dtype"),
        ((*PI0, "--token", "secret", "--Key=secret", "--fp16"), "--token ... --Key=... --fp16 ("),
    ],
)
def test_a_bad_flag_gets_one_message(flags, cause):
    assert_one_message(run(*COMMAND, *flags), cause)


def test_a_second_server_cannot_share_the_port(server):
    port = server.address.split(":")[1]
    assert_one_message(run(*COMMAND, *PI0, "--port", port, "--metrics-port", "0"), "in use")
