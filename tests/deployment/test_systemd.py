"""The unit file, checked by systemd's own tool. No systemd runs it."""

import re
import sys
from pathlib import Path

from pi0_server.settings import Settings
from pi0_server.slips import find_slips
from tests.deployment.tools import ROOT, run

UNIT = (ROOT / "systemd/pi0-serve@.service").read_text()


def test_the_unit_is_valid(tmp_path):
    installed = str(Path(sys.executable).parent)
    (tmp_path / "pi0-serve@.service").write_text(UNIT.replace("/opt/pi0/bin", installed))
    # With this flag, a warning about our unit, such as an unknown key, is an error too.
    run("systemd-analyze", "verify", "--recursive-errors=no", tmp_path / "pi0-serve@1.service")


def test_the_documented_settings_give_each_gpu_its_own_ports(monkeypatch):
    page = (ROOT / "docs/deployment.md").read_text("utf-8")
    variables = dict(
        re.findall(r"^(PI0_\w+)=(.*)", re.search(r"```ini\n(.*?)```", page, re.S)[1], re.M)
    )
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    ports = []
    for gpu in "01":
        flags = re.search(r"^ExecStart=(.*)", UNIT, re.M)[1].replace("%i", gpu).split()[1:]
        assert not find_slips(flags, variables)
        settings = Settings(_cli_parse_args=flags)
        ports += [settings.port, settings.metrics_port]
    assert ports == [50050, 9460, 50051, 9461]
