"""What can be checked of docker/ in seconds. `make check-image` runs the image's own steps."""

import importlib.metadata
import json
import os
import re
import sys
from pathlib import Path

import yaml
from packaging.requirements import Requirement
from packaging.version import Version

from pi0_client import Credentials, PolicyClient
from pi0_client.commands import ctl
from testkit.server_process import ServerProcess
from tests.deployment import image
from tests.deployment.tools import CHART, ROOT, run

DOCKER = ROOT / "docker"


def test_the_image_pins_what_the_server_needs():
    pins = dict(re.findall(r"^([\w-]+)==(\S+)$", (DOCKER / "requirements.txt").read_text(), re.M))
    for needed in map(Requirement, importlib.metadata.requires("pi0-serve")):
        if needed.name != "matplotlib":  # only `pi0-ctl replay --draw` uses it
            assert pins[needed.name] in needed.specifier, needed
    assert Version(pins["triton"]) >= Version("3.8")  # older ones cannot compile for Jetson Thor
    # Older wheels for ARM have a tag that `pip check` rejects.
    assert Version(pins["nvidia-cusparselt-cu13"]) >= Version("0.8.1.post1")


def compose_services(override, home):
    files = "-f", DOCKER / "compose.yaml", "-f", DOCKER / override
    config = run("docker-compose", *files, "config", "--format", "json", env={"HOME": str(home)})
    return json.loads(config)["services"]


def test_compose_gives_each_of_two_servers_its_own_gpu_and_ports(tmp_path):
    services = compose_services("compose.two-gpus.yaml", tmp_path)
    servers = services["server"], services["server-1"]
    for gpu, server in enumerate(servers):
        (device,) = server["deploy"]["resources"]["reservations"]["devices"]
        assert device["device_ids"] == [str(gpu)] and server["environment"]["PI0_DEVICE"] == "cuda"
    ports = [port["published"] for server in servers for port in server["ports"]]
    assert ports == ["50051", "8000", "50052", "8001"]
    assert servers[0]["volumes"] == servers[1]["volumes"]  # and so the same tokens

    expected = yaml.safe_load((DOCKER / "prometheus.yaml").read_bytes())
    expected["scrape_configs"][0]["static_configs"][0]["targets"].append("server-1:9464")
    mounted = Path(services["prometheus"]["volumes"][0]["source"])
    assert yaml.safe_load(mounted.read_bytes()) == expected


def test_compose_is_valid_and_its_server_starts_with_a_token(tmp_path):
    services = compose_services("compose.gpu.yaml", tmp_path)
    version = yaml.safe_load((CHART / "Chart.yaml").read_bytes())["appVersion"]
    assert services["server"]["image"] == f"pi0-serve:{version}"
    assert version == importlib.metadata.version("pi0-serve")
    for service in services.values():
        assert {port["host_ip"] for port in service["ports"]} == {"127.0.0.1"}
        assert all(Path(v["source"]).exists() for v in service["volumes"] if v["type"] == "bind")

    (tmp_path / "cache").mkdir()
    variables = image.environment(tmp_path)
    variables |= {k: image.under(tmp_path, v) for k, v in services["server"]["environment"].items()}
    variables |= {
        "PI0_HOST": "127.0.0.1",
        "PI0_DEVICE": "cpu",
        "PATH": f"{Path(sys.executable).parent}:{os.defpath}",
    }
    variables |= {f"PI0_{port}": "0" for port in ("PORT", "METRICS_PORT", "OPENPI_PORT")}
    command = [part.replace("$$", "$") for part in services["server"]["entrypoint"]]
    with ServerProcess(command=command, env=variables) as server:
        credentials = Credentials(token_file=variables["PI0_TOKEN_FILE"])
        with PolicyClient(server.address, credentials=credentials) as client:
            assert client.describe().action_names == ("x", "y", "opening")
        for variable, status in (("PI0_OPERATOR_TOKEN_FILE", 0), ("PI0_TOKEN_FILE", 1)):
            assert (
                ctl.main(["robots", server.address, "--token-file", variables[variable]]) == status
            )
