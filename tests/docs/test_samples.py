"""Every block on every page is of a kind that some test checks. Files are checked here."""

import json
import re
import subprocess

import pytest

from pi0_model.recipe.draft import Draft
from pi0_server.catalog.file import read_policies
from pi0_server.policies.settings import PolicySettings
from pi0_server.settings import Settings
from pi0_server.slips import find_slips
from tests.deployment.tools import CHART, free_port, nginx_flags, run
from tests.docs.pages import ADDRESS, ROOT, SAMPLES
from tests.docs.shell import script_of

_PRODUCT = ("client", "server", "model", "demo")


def check_json(sample, file, monkeypatch):
    values = json.loads(sample.text).values()
    if any(isinstance(value, dict) and "checkpoint" in value for value in values):
        read_policies(file, PolicySettings())
    else:
        Draft().override_from(file)


def check_chart_values(sample, file, monkeypatch):
    names_a_policy = re.search(r"^(checkpoint|policies):", sample.text, re.M)
    required = [] if names_a_policy else ["--set=checkpoint=demo"]
    run("helm", "template", CHART, "--values", file, *required)


def check_environment_file(sample, file, monkeypatch):
    lines = [line for line in sample.text.splitlines() if line and not line.startswith("#")]
    variables = dict(line.split("=", 1) for line in lines)
    assert not find_slips([], variables)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    Settings()


def check_nginx(sample, file, monkeypatch):
    address = f"127.0.0.1:{free_port()}"
    block = re.sub(r"listen \d+", f"listen {address}", ADDRESS.sub(address, sample.text))
    run("nginx", "-t", *nginx_flags(block, file.parent), cwd=file.parent)


def check_diagram(sample, file, monkeypatch):
    """Mermaid's own parser needs a browser. It would draw a misspelt name as one more party."""
    assert sample.text.startswith("sequenceDiagram")
    arrows = re.findall(r"^ *(\w+) *--?>>? *(\w+):", sample.text, re.M)
    parties = set(re.findall(r"participant (\w+)", sample.text))
    assert {party for arrow in arrows for party in arrow} == parties


def check_output(sample, file, monkeypatch):
    """What a program prints. Its first words must be some program's."""
    opening = " ".join(sample.text.split()[:4])
    sources = [file for part in _PRODUCT for file in ROOT.glob(f"{part}/**/*.py")]
    assert any(opening in source.read_text("utf-8") for source in sources)


def check_shell(sample, file, monkeypatch):
    """test_commands.py goes on from here."""
    assert script_of(sample)
    subprocess.run(["bash", "-n"], input=script_of(sample), text=True, check=True)


def check_python(sample, file, monkeypatch):
    """test_python.py goes on from here."""
    compile(sample.text, str(sample), "exec")


CHECKS = {
    "console": check_shell,
    "ini": check_environment_file,
    "json": check_json,
    "mermaid": check_diagram,
    "nginx": check_nginx,
    "python": check_python,
    "sh": check_shell,
    "text": check_output,
    "yaml": check_chart_values,
}


@pytest.mark.parametrize("sample", SAMPLES, ids=str)
def test_a_sample_is_read_by_the_program_that_it_is_for(sample, tmp_path, monkeypatch):
    assert sample.language in CHECKS, f"begin the block with ``` and one of {', '.join(CHECKS)}"
    (file := tmp_path / "sample").write_text(sample.text, "utf-8")
    CHECKS[sample.language](sample, file, monkeypatch)
