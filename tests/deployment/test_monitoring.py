"""The dashboards and alerts, against a real Prometheus and Grafana's own schema."""

import enum
import importlib
import json
import re
import runpy
import typing
import urllib.parse

import pytest
import yaml
from grafana_foundation_sdk.models import dashboard, prometheus

from pi0_client import Controller
from pi0_client.commands.load import run_load
from testkit.modelled import MODELS, modelled_policy
from testkit.server_process import http_get
from testkit.waiting import wait_until
from tests.deployment.tools import CHART, ROOT, free_port, is_listening, run, running

ALERTS = CHART / "files/alerts.yaml"
RULES = {rule["alert"]: rule for rule in yaml.safe_load(ALERTS.read_bytes())["groups"][0]["rules"]}
FILES = {file.name: file.read_text() for file in (CHART / "files/dashboards").iterdir()}
PANELS = [panel for text in FILES.values() for panel in json.loads(text)["panels"]]


def test_the_dashboards_are_what_their_script_writes():
    assert runpy.run_path(ROOT / "helm/dashboards.py")["dashboards"]() == FILES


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


def test_every_dashboard_query_returns_data_from_a_loaded_server(serve, tmp_path):
    port, settings = free_port(), yaml.safe_load((ROOT / "docker/prometheus.yaml").read_bytes())

    def get(path, **query):
        return http_get(f"http://127.0.0.1:{port}/{path}?{urllib.parse.urlencode(query)}")

    def values(query):
        for name, value in {
            "$job": "pi0-serve",
            "$instance": ".*",
            "$__rate_interval": "1m",
        }.items():
            query = query.replace(name, value)
        return [
            row["value"][1]
            for row in json.loads(get("api/v1/query", query=query)[1])["data"]["result"]
        ]

    with serve(modelled_policy(MODELS["h100"])) as server, Controller(server.address):
        settings["global"]["scrape_interval"], settings["rule_files"] = "200ms", [str(ALERTS)]
        settings["scrape_configs"][0]["static_configs"][0]["targets"] = [server.metrics_url[7:]]
        (tmp_path / "prometheus.yml").write_text(yaml.safe_dump(settings))
        with running(
            "prometheus",
            "--config.file=prometheus.yml",
            "--storage.tsdb.path=data",
            f"--web.listen-address=127.0.0.1:{port}",
            folder=tmp_path,
        ):
            wait_until(
                lambda: is_listening(port) and get("-/ready")[0] == 200 and values("pi0_ready")
            )
            assert run_load([server.address], robots=3, hz=50, seconds=3).chunks
            for panel in PANELS:
                for target in panel["targets"]:
                    found = values(target["expr"])
                    assert found and "NaN" not in found, (panel["title"], target["expr"])
            for metric in set(re.findall(r"pi0_\w+", ALERTS.read_text())):
                assert values(f'{metric}{{job="pi0-serve"}}'), metric


HEALTHY = {
    "pi0_ready": "1+0x30",
    "pi0_robots": "4+0x12 3+0x17",
    "pi0_robots_cut_off": "0+0x1 1+0x8 0+0x19",  # of a robot that had failed over
    "pi0_spare_robots": "0+0x30",
    "pi0_robots_refused_total": "0+0x30",
    "pi0_robot_ticks_total": "0+3000x30",
    "pi0_robot_starved_ticks_total": "0+1x30",
    'pi0_requests_total outcome="chunk"': "0+120x30",
    'pi0_requests_total outcome="inference_failed"': "0+0x15 1+0x15",
    'pi0_refusals_total cause="state"': "0+1x30",
    "pi0_deadlines_missed_total": "0+1x30",
    "pi0_token_file_problems": "0+0x30",
    'pi0_requests_total outcome="busy"': "0+1x30",
    "pi0_states_out_of_range_total": "0+1x30",
    'pi0_policy_info engine="eager, prepacked weights; float32 on cpu"': "1+0x30",
}
# The series that goes wrong, and the labels that the alert then has beside its job.
TROUBLES = {
    "Pi0NoReplicaReady": ("pi0_ready", "0+0x30", None),
    "Pi0RobotsStarving": ("pi0_robot_starved_ticks_total", "0+30x30", {}),
    "Pi0RobotCutOff": ("pi0_robots_cut_off", "0+0x12 1+0x17", None),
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
            {"eval_time": "18m", "alertname": name, "exp_alerts": alerts}
            for name, alerts in expected.items()
        ],
    }
    (tmp_path / "test.yaml").write_text(
        yaml.safe_dump({"rule_files": [str(ALERTS)], "tests": [test]})
    )
    assert "SUCCESS" in run("promtool", "test", "rules", tmp_path / "test.yaml")
