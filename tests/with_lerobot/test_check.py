"""`pi0-check`, on the demo's episodes as a LeRobot dataset."""

import json
import re
import socket

import pytest

from pi0_server.settings import Settings
from testkit import in_lerobot
from testkit.loading import load_policy
from testkit.policies_file import PoliciesFile

FAULTS = ("none", "swapped", "reordered", "reordered_with_names", "centimetres", "half_rate")
TOP = "observation.images.top"
MARKUP = "fetch the red puck <script>"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("check")


@pytest.fixture(scope="module")
def ran(lerobot_python, serve, folder):
    def demo(**recipe):
        (file := folder / "recipe.json").write_text(json.dumps(recipe))
        return serve(
            load_policy(Settings(checkpoint="demo", recipe=file, device="cpu", max_batch=16))
        )

    with (
        demo() as right,
        demo(control_hz=None, num_steps=10) as fewer_steps,
        demo(num_steps=1) as one_step,
        serve(policies=PoliciesFile(folder / "policies.json").write(a="demo", b="demo")) as both,
        socket.socket() as unused,
    ):
        unused.bind(("127.0.0.1", 0))
        checks = {fault: (fault, right.address) for fault in FAULTS} | {
            "blind": ("none", right.address, f"--rename-map={json.dumps({TOP: 'other'})}"),
            "by name": ("reordered_with_names", right.address, "--by-name"),
            "unknown rate": ("half_rate", fewer_steps.address),
            "fewer steps": ("none", right.address, fewer_steps.address),
            "one step": ("none", right.address, one_step.address),
            "two policies": ("none", both.address, "--policy=a", "--second-policy=b", "--frames=4"),
            "no policy": ("none", both.address),
            "markup": ("none", right.address, "--prompt", MARKUP, "--frames=1"),
            "no dataset": ("missing", right.address),
            "no server": ("none", f"127.0.0.1:{unused.getsockname()[1]}", "--timeout=0.2"),
        }
        commands = {f"write {f}": ["write-demo", folder / f, f, "4"] for f in FAULTS}
        for name, (dataset, *words) in checks.items():
            paths = f"--dataset={folder / dataset}", f"--page={folder / name}.html"
            commands[name] = ["pi0-check", "--frames=24", *words, *paths]
        return in_lerobot.run(lerobot_python, folder, commands)


@pytest.mark.parametrize(
    ("check", "code", "verdict"),
    [
        ("none", 0, "PASS"),
        ("swapped", 1, "Swapped cameras: with top and wrist"),
        ("reordered", 1, "do not follow the recording"),
        ("reordered_with_names", 1, "Reordered joints"),
        ("blind", 1, r"cameras \['top'\] are not among"),
        ("by name", 0, "PASS"),
        ("centimetres", 1, "refused.*units"),
        ("half_rate", 1, "Wrong frame rate.* 25 .* trained at 50"),
        ("unknown rate", 1, "Wrong frame rate.* 25 .* about 50"),
        ("fewer steps", 0, "(?s)Between the two.*PASS.*PASS"),
        ("one step", 1, "(?s)PASS.*FAIL.*where that of"),
        ("two policies", 0, "(?s)PASS .*/a.*PASS .*/b"),
        ("no policy", 2, "'a'.*'b'"),
        ("no dataset", 2, "neither a folder"),
        ("no server", 2, "unavailable"),
    ],
)
def test_the_verdict(ran, check, code, verdict):
    assert ran[check]["returned"] == code, ran[check]["printed"]
    assert re.search(verdict, ran[check]["printed"]), ran[check]["printed"]


def test_the_page_needs_no_other_file_and_keeps_text_as_text(ran, folder):
    page = (folder / "fewer steps.html").read_text("utf-8")
    assert page.count("data:image/png") == page.count("src=") == 6 * 2 and " href" not in page
    assert page.count("<polyline") == 6 * 3 * 3
    page = (folder / "markup.html").read_text("utf-8")
    assert "puck &lt;script&gt;" in page and "<script" not in page
