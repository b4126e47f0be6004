"""What the chart renders from its values, and what it refuses."""

import json
import os

import pytest
import yaml

from pi0_server.catalog.file import read_policies
from pi0_server.policies.settings import PolicySettings
from pi0_server.settings import Settings
from tests.deployment.tools import CHART, run

CLAIM = "checkpointClaim=weights"
MIG = r"nvidia\.com/mig-3g\.40gb"
POLICY = "policies.a.checkpoint=lab/a"


def render(*settings, release="arms", namespace="robots", values=os.devnull):
    flags = [f"--values={values}", *(f"--set={setting}" for setting in settings)]
    text = run("helm", "template", release, CHART, "--namespace", namespace, *flags)
    return {(o["kind"], o["metadata"]["name"]): o for o in yaml.safe_load_all(text) if o}


def container(*settings):
    deployment = render(*settings)["Deployment", "arms-pi0-serve"]
    return deployment["spec"]["template"]["spec"]["containers"][0]


@pytest.mark.parametrize(
    ("setting", "limits"),
    [
        (f"resources.limits.{MIG}=1", {"nvidia.com/mig-3g.40gb": 1}),
        (f"resources.requests.{MIG}=1", {"nvidia.com/mig-3g.40gb": 1}),
        (
            rf"resources.limits.{MIG}=1,resources.limits.nvidia\.com/gpu=0",
            {"nvidia.com/mig-3g.40gb": 1},
        ),
        (r"resources.limits.nvidia\.com/gpu\.shared=1", {"nvidia.com/gpu.shared": 1}),
        (r"resources.limits.nvidia\.com/gpumem=9", {"nvidia.com/gpu": 1, "nvidia.com/gpumem": 9}),
        ("resources=null", {"nvidia.com/gpu": 1}),
    ],
)
def test_a_pod_asks_for_one_gpu_or_slice(setting, limits):
    assert container("checkpoint=demo", setting)["resources"]["limits"] == limits


@pytest.mark.parametrize(
    "settings",
    [
        "checkpoint=lab/fold@main:checkpoints/100",
        "checkpoint=gs://bucket/run/100,extraArgs={--bucket-credentials=google_default}",
        f"checkpoint=/checkpoints,{CLAIM},extraArgs={{--tokenizer,/checkpoints/t.model}}",
        "checkpoint=runs/fold/100,cacheClaim=cache",
        "checkpoint=/nfs/a,extraVolumeMounts[0].name=nfs,extraVolumeMounts[0].mountPath=/nfs/",
        "checkpoint=/cache/a,initContainers[0].name=fetch",
        "checkpoint=/models/a,image.tag=with-weights",
        "checkpoint=demo,extraArgs={--bucket-credentials=/vault/key.json},otherFolders={/vault}",
        f"{POLICY},policies.a.tokenizer=https://example.org/t.model",
    ],
)
def test_paths_that_the_pod_can_have_are_accepted(settings):
    assert container(settings)["name"] == "server"


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ("checkpoint=", "either checkpoint or policies"),
        ("policies.a=null", "either checkpoint or policies"),
        (f"checkpoint=demo,{POLICY}", "not both"),
        ("checkpoint=demo,replicaCount=2", "replicaCount"),
        ("checkpoint=demo,service.type=LoadBalancer", "unencrypted"),
        ("checkpoint=demo,service.nodePort=30051", "needs service.type"),
        ("checkpoint=demo,tls.clientCaSecret=robots", "needs tls.secret"),
        ("checkpoint=demo,serviceAccount.create=false", "serviceAccount.name"),
        ("checkpoint=demo,image.digest=abc", "digest"),
        (r"checkpoint=demo,resources.limits.nvidia\.com/gpu=2", "raise replicas"),
        (
            rf"checkpoint=demo,resources.limits.nvidia\.com/gpu=1,resources.limits.{MIG}=1",
            "one GPU",
        ),
        (f"checkpoint=demo,gpu=false,resources.limits.{MIG}=1", "gpu is false"),
        ("checkpoint=/checkpoints/a", "checkpoint is the local path /checkpoints/a"),
        (f"checkpoint=/checkpoints-2/a,{CLAIM}", "no volume"),
        (f"checkpoint=/checkpoints/../a,{CLAIM}", "no volume"),
        ("checkpoint=./a,image.tag=with-weights", "/cache/a, which is on no volume"),
        ("checkpoint=demo,extraArgs={--norm-stats,/a.json}", "--norm-stats is the local path"),
        ("checkpoint=demo,env[0].name=PI0_TOKENIZER,env[0].value=/t", "PI0_TOKENIZER is the local"),
        (f"{POLICY},policies.a.recipe=a.json,{CLAIM}", "policies.a.recipe is the local path"),
        (
            f"{POLICY},policies.a.canary.checkpoint=/b,policies.a.canary.share=1",
            "canary.checkpoint",
        ),
        (f"{POLICY},policies.a.canary.checkpoint=demo", "share"),
        (f"{POLICY},policies.a.canary.checkpoint=demo,policies.a.canary.share=10", "share"),
        (f"{POLICY},policies.a.canary.checkpoint=demo,policies.a.canary.share=1.5", "share"),
        (
            f"{POLICY},policies.a.config=b,policies.a.canary.checkpoint=demo,policies.a.canary.share=1",
            "must give its own",
        ),
        (f"{POLICY},policies.a.numSteps=4", "numSteps"),
        (f"{POLICY},recipe.num_steps=4", "each policy has its own"),
    ],
)
def test_wrong_or_unsafe_values_are_refused(settings, cause):
    with pytest.raises(RuntimeError, match=cause):
        render(settings)


def test_a_recipe_from_set_has_numbers_where_it_should():
    settings = "recipe.control_hz=12.5", "recipe.state_statistics.std={0.5,1e-3,2}"
    texts = "recipe.lerobot_version=0.4", "recipe.state_names={1.1}"
    files = render("checkpoint=demo", *settings, *texts)["ConfigMap", "arms-pi0-serve-recipe"]
    assert json.loads(files["data"]["recipe.json"]) == {
        "control_hz": 12.5,
        "state_statistics": {"std": [0.5, 0.001, 2]},
        "lerobot_version": "0.4",
        "state_names": ["1.1"],
    }


def test_the_server_reads_policies_as_users_type_them(tmp_path):
    (tmp_path / "values.yaml").write_text("""
        checkpointClaim: weights
        policies:
          'π "0": $(HOME) {{ . }} <a/b>':
            checkpoint: /checkpoints/"a" & b
            rtc: off
            recipe: {rtc_mode: off, default_prompt: "1.5", control_hz: 30}
            canary: {checkpoint: lab/b, share: 1, recipe: null, rtc: ""}
          removed: {checkpoint: demo}
    """, "utf-8")  # fmt: skip
    settings = "checkpoint=demo", "num_steps=4", "fp8=true", "compile=false"
    settings += "canary.checkpoint=lab/b", "canary.share=0.25"
    objects = render(
        *(rf"policies.1\.0\,x.{setting}" for setting in settings),
        "policies.2027.checkpoint=demo,policies.removed=null",
        values=tmp_path / "values.yaml",
    )
    for name, text in objects["ConfigMap", "arms-pi0-serve-policies"]["data"].items():
        (tmp_path / name).write_text(text, "utf-8")
    entries = read_policies(tmp_path / "policies.json", Settings(checkpoint="unused"))
    assert list(entries) == ["1.0,x", "2027", 'π "0": $(HOME) {{ . }} <a/b>']

    from_set, _, from_file = entries.values()
    assert from_set.current.settings == PolicySettings(
        checkpoint="demo", num_steps=4, fp8=True, compile=False
    )
    assert (from_set.canary.settings.checkpoint, from_set.share) == ("lab/b", 0.25)
    current = from_file.current.settings
    assert (current.checkpoint, current.rtc) == ('/checkpoints/"a" & b', "off")
    recipe = {"rtc_mode": "off", "default_prompt": "1.5", "control_hz": 30}
    assert json.loads(current.recipe.read_bytes()) == recipe
    assert (from_file.canary.settings, from_file.share) == (PolicySettings(checkpoint="lab/b"), 1)


def test_the_schema_has_each_setting_of_a_policy():
    schema = json.loads((CHART / "values.schema.json").read_bytes())["definitions"]["policy"]
    assert {*schema["properties"], "device"} == {*PolicySettings.model_fields, "canary", "share"}


def test_no_two_releases_share_a_dashboard_or_an_alert():
    monitoring = "checkpoint=demo", "monitoring.serviceMonitor=true", "monitoring.alerts=true"
    identities = []
    for release, namespace in (("a", "b"), ("a", "c"), ("x" * 53, "b"), ("x" * 52 + "y", "b")):
        objects = render(*monitoring, release=release, namespace=namespace).values()
        (files,) = (each["data"] for each in objects if each["kind"] == "ConfigMap")
        for file, text in files.items():
            dashboard = json.loads(text)
            chosen = {v["name"]: v.get("current") for v in dashboard["templating"]["list"]}
            assert chosen["namespace"]["value"] == namespace
            assert len(dashboard["uid"]) <= 40  # Grafana's limit
            identities += [file, dashboard["uid"], dashboard["title"]]
        (rules,) = (each["spec"] for each in objects if each["kind"] == "PrometheusRule")
        identities += [(r["alert"], *r["labels"].values()) for r in rules["groups"][0]["rules"]]
    assert len(set(identities)) == len(identities) > 36
