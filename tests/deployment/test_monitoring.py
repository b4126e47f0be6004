"""The dashboards and alerts, against a real Prometheus and Grafana's own schema."""

import contextlib
import enum
import importlib
import json
import re
import time
import typing
import urllib.parse

import pytest
import yaml
from grafana_foundation_sdk.models import dashboard, prometheus

from helm.dashboards.pages import dashboards
from pi0_client import Controller
from pi0_client.commands.load import run_load
from testkit.modelled import ModelledLoader
from testkit.policies_file import with_canary
from testkit.server_process import http_get
from testkit.waiting import wait_until
from tests.deployment.tools import (
    CHART,
    ROOT,
    free_port,
    is_listening,
    run,
    running,
    with_variables,
)

ALERTS = CHART / "files/alerts.yaml"
RULES = {rule["alert"]: rule for rule in yaml.safe_load(ALERTS.read_bytes())["groups"][0]["rules"]}
FILES = {file.name: file.read_text() for file in (CHART / "files/dashboards").iterdir()}
PANELS = [panel for text in FILES.values() for panel in json.loads(text)["panels"]]


def test_the_dashboards_are_what_their_script_writes():
    assert dashboards() == FILES


def fits(value, kind):
    """Whether JSON has only the fields and values that a type of Grafana's SDK has."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is typing.Union:
        return any(fits(value, option) for option in arguments)
    if origin is typing.Literal:
        return value in arguments
    if origin is list:
        return isinstance(value, list) and all(fits(item, arguments[0]) for item in value)
    if origin is dict or kind in (object, str, bool, int, float, type(None)):
        return isinstance(value, (int, float) if kind is float else origin or kind)
    if issubclass(kind, enum.Enum):
        return value in [member.value for member in kind]
    if kind.__name__ == "Dataquery" and kind is not prometheus.Dataquery:
        return fits(value, prometheus.Dataquery)
    fields = {
        name.removesuffix("_val").replace("_", ""): t
        for name, t in typing.get_type_hints(kind).items()
    }
    return isinstance(value, dict) and all(
        key.lower() in fields and fits(item, fields[key.lower()]) for key, item in value.items()
    )


def test_the_dashboards_fit_grafanas_schema():
    for text in FILES.values():
        assert fits(json.loads(text), dashboard.Dashboard)
        for right, wrong in (
            ("gridPos", "position"),
            ("legendFormat", "legend"),
            ('"query",', '"sql",'),
        ):
            assert not fits(json.loads(text.replace(right, wrong)), dashboard.Dashboard)
    for panel in PANELS:
        models = importlib.import_module(f"grafana_foundation_sdk.models.{panel['type']}")
        assert fits(panel["options"], models.Options)
        if custom := panel["fieldConfig"]["defaults"].get("custom"):
            assert fits(custom, models.FieldConfig)


class Prometheus:
    def __init__(self, port):
        self._port = port

    def is_ready(self):
        return is_listening(self._port) and self._get("-/ready")[0] == 200

    def values(self, query, **options):
        answer = json.loads(self._get("api/v1/query", query=with_variables(query), **options)[1])
        return [row["value"][1] for row in answer["data"]["result"]]

    def _get(self, path, **query):
        return http_get(f"http://127.0.0.1:{self._port}/{path}?{urllib.parse.urlencode(query)}")


@contextlib.contextmanager
def scraping(server, folder):
    port, settings = free_port(), yaml.safe_load((ROOT / "docker/prometheus.yaml").read_bytes())
    settings["global"]["scrape_interval"], settings["rule_files"] = "200ms", [str(ALERTS)]
    settings["scrape_configs"][0]["static_configs"][0]["targets"] = [server.metrics_url[7:]]
    (folder / "prometheus.yml").write_text(yaml.safe_dump(settings))
    flags = "--config.file=prometheus.yml", f"--web.listen-address=127.0.0.1:{port}"
    with running("prometheus", *flags, "--storage.tsdb.path=data", folder=folder):
        scraper = Prometheus(port)
        wait_until(lambda: scraper.is_ready() and scraper.values("pi0_ready"))
        yield scraper


def test_every_query_returns_data_from_a_loaded_server(serve, policies, case, tmp_path):
    policies.write(fold=with_canary("v3", "v4", share=1))
    with (
        serve(policies=policies.path, loader=ModelledLoader()) as server,
        Controller(server.address) as robot,
    ):
        for success in [True] * 15 + [False] * 5:  # before the first scrape
            wait_until(lambda: robot.step(**case.observation) is not None)
            robot.reset(success=success)
        with scraping(server, tmp_path) as scraper:
            assert run_load([server.address], robots=3, hz=50, seconds=3).chunks
            for panel in PANELS:
                for target in panel["targets"]:
                    # Episodes are added up at whole minutes.
                    when = {"time": time.time() + 60} if "$__range" in target["expr"] else {}
                    found = scraper.values(target["expr"], **when)
                    assert found and "NaN" not in found, (panel["title"], target["legendFormat"])
                    if target["legendFormat"] == "success rate":
                        assert found == ["0.75"]
            for metric in set(re.findall(r"pi0_\w+", ALERTS.read_text())):
                assert scraper.values(f'{metric}{{job="pi0-serve"}}'), metric

            failed = RULES["Pi0UpdateFailed"]["expr"]
            assert not scraper.values(failed)
            policies.path.write_text("{")
            wait_until(lambda: scraper.values(failed))


HEALTHY = {
    "pi0_ready": "1+0x30",
    "pi0_robots": "4+0x24 3+0x5",
    "pi0_robots_cut_off": "0+0x13 1+0x8 0+0x7",  # of a robot that had failed over
    "pi0_spare_robots": "0+0x30",
    "pi0_robots_refused_total": "0+0x30",
    "pi0_robot_ticks_total": "0+3000x30",
    "pi0_robot_starved_ticks_total": "0+1x30",
    'pi0_requests_total outcome="chunk"': "0+120x30",
    'pi0_requests_total outcome="inference_failed"': "0+0x27 1+0x2",
    'pi0_refusals_total cause="state"': "0+1x30",
    "pi0_deadlines_missed_total": "0+1x30",
    "pi0_token_file_problems": "0+0x30",
    "pi0_policies_problems": "0+0x29 1",  # of a file that is being saved
    "pi0_policies_loading": "0+0x5 1+0x24",
    'pi0_requests_total outcome="busy"': "0+1x30",
    "pi0_states_out_of_range_total": "0+1x30",
    'pi0_policy_info engine="eager, prepacked weights; float32 on cpu"': "1+0x30",
}
# The series that goes wrong, and the labels that the alert then has beside its job.
TROUBLES = {
    "Pi0NoReplicaReady": ("pi0_ready", "0+0x30", None),
    "Pi0RobotsStarving": ("pi0_robot_starved_ticks_total", "0+30x30", {}),
    "Pi0RobotCutOff": ("pi0_robots_cut_off", "0+0x24 1+0x5", None),
    "Pi0DeadlinesMissed": ("pi0_deadlines_missed_total", "0+12x30", {}),
    "Pi0FleetFull": ("pi0_robots_refused_total", "0+60x30", None),
    "Pi0InferenceFailing": (
        'pi0_requests_total outcome="inference_failed"',
        "0+1x30",
        {"outcome": "inference_failed"},
    ),
    "Pi0RequestsRefused": ('pi0_refusals_total cause="state"', "0+120x30", {"cause": "state"}),
    "Pi0StatesOutOfRange": ("pi0_states_out_of_range_total", "0+12x30", {}),
    "Pi0TokenFileDamaged": ("pi0_token_file_problems", "1+0x30", {}),
    "Pi0ClientsTurnedAway": ('pi0_requests_total outcome="busy"', "0+30x30", {"outcome": "busy"}),
    "Pi0SlowEnginePath": ("pi0_engine_fallback", "1+0x30", {}),
    "Pi0UpdateFailed": ("pi0_policies_problems", "0+0x15 1+0x14", {}),
    "Pi0UpdateStuck": ("pi0_policies_loading", "1+0x30", {}),
}


@pytest.mark.parametrize("firing", [None, *RULES])
def test_each_alert_fires_for_its_own_trouble_alone(tmp_path, firing):
    series, expected = dict(HEALTHY), {name: [] for name in RULES}
    if firing:
        name, series[name], labels = TROUBLES[firing]
        labels = RULES[firing]["labels"] | ({} if labels is None else labels | {"job": "pi0-serve"})
        expected[firing] = [{"exp_labels": labels, "exp_annotations": RULES[firing]["annotations"]}]
    test = {
        "interval": "1m",
        "input_series": [
            {
                "series": '{}{{job="pi0-serve", {}}}'.format(*name.partition(" ")[::2]),
                "values": values,
            }
            for name, values in series.items()
        ],
        "alert_rule_test": [
            {"eval_time": "30m", "alertname": name, "exp_alerts": alerts}
            for name, alerts in expected.items()
        ],
    }
    (tmp_path / "test.yaml").write_text(
        yaml.safe_dump({"rule_files": [str(ALERTS)], "tests": [test]})
    )
    assert "SUCCESS" in run("promtool", "test", "rules", tmp_path / "test.yaml")
