"""The chart, against a real API server. It has no nodes, so we start the container's command."""

import base64
import contextlib
import json
import os
import re
import ssl
import subprocess
import tempfile
import urllib.error
import urllib.request
from pathlib import Path

import pytest
import trustme
import yaml

from pi0_client import Credentials, PolicyClient, Unauthorized
from pi0_client.commands import ctl
from pi0_demo.simulated_robot import SimulatedRobot
from pi0_server.settings import Settings
from testkit.policies_file import loaded
from testkit.server_process import COMMAND, ServerProcess, http_get
from testkit.waiting import wait_until
from tests.deployment import image
from tests.deployment.tools import CHART, free_port, is_listening, run, running

ADMIN = "only-for-this-test"
CORE, APPS = "/api/v1/namespaces/robots", "/apis/apps/v1/namespaces/robots"
EVERYTHING = {
    "checkpoint": "demo",
    "gpu": False,
    "recipe": {"num_steps": 4},
    "extraArgs": ["--max-batch", 2],
    "env": [{"name": "PI0_RTC", "value": "trained"}],
    "checkpointClaim": "weights",
    "cacheClaim": "cache",
    "tls": {"secret": "certificate", "clientCaSecret": "certificate"},
    "openpi": True,
    "service": {"type": "LoadBalancer"},
    "autoscaling": {"enabled": True},
    "monitoring": {"serviceMonitor": True, "alerts": True, "labels": {"release": "metrics"}},
    "networkPolicy": {"enabled": True, "robots": [{"ipBlock": {"cidr": "10.1.0.0/16"}}]},
    "spareGpu": True,
    "podAnnotations": {"team": "arms"},
}
DIGEST = "sha256:" + "a" * 64
ORDINARY = {
    "checkpoint": "/data/fold",
    "policyName": "fold",
    "fullnameOverride": "ordinary",
    "image": {"tag": 20270104, "digest": DIGEST},
    "imagePullSecrets": [{"name": "registry"}],
    "commonLabels": {"team": "arms"},
    "podLabels": {"floor": 2, "app.kubernetes.io/name": "would break the selector"},
    "podAnnotations": {"prometheus.io/scrape": True},
    "priorityClassName": "system-cluster-critical",
    "topologySpreadConstraints": [
        {"maxSkew": 1, "topologyKey": "zone", "whenUnsatisfiable": "ScheduleAnyway"}
    ],
    "extraVolumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}],
    "extraVolumeMounts": [{"name": "data", "mountPath": "/data"}],
    "envFrom": [{"secretRef": {"name": "hub"}}],
    "podSecurityContext": {"runAsUser": 1000},
    "securityContext": {"readOnlyRootFilesystem": False},
    "dnsConfig": {"options": [{"name": "ndots", "value": "2"}]},
    "serviceAccount": {"name": "shared"},
    "podDisruptionBudget": {"maxUnavailable": "50%"},
    "openpi": True,
    "service": {
        "type": "NodePort",
        "allowPlaintext": True,
        "nodePort": 30051,
        "openpiNodePort": 30080,
        "externalTrafficPolicy": "Local",
        "ipFamilyPolicy": "PreferDualStack",
    },
}


class Cluster:
    def __init__(self, folder, port, authority):
        self.folder, self.url = folder, f"https://127.0.0.1:{port}"
        self._tls = ssl.create_default_context(cadata=authority.cert_pem.bytes().decode())

    def call(self, path, body=None, method=None):
        headers = {"Authorization": f"Bearer {ADMIN}", "Content-Type": "application/json"}
        request = urllib.request.Request(
            self.url + path, body and json.dumps(body).encode(), headers, method=method
        )
        try:
            with urllib.request.urlopen(request, context=self._tls, timeout=30) as response:
                return json.load(response)
        except urllib.error.HTTPError as error:
            raise RuntimeError(error.read().decode()) from None

    def is_up(self):
        with contextlib.suppress(RuntimeError, OSError):
            return self.call("/api/v1/namespaces/default")

    def helm(self, verb, release, values, *flags):
        (self.folder / "values.json").write_text(json.dumps(values))
        source = (CHART, "--values", "values.json") if values is not None else ()
        return run(
            "helm", verb, release, *source, *flags, "--namespace", "robots",
            "--kube-apiserver", self.url, "--kube-token", ADMIN, "--kube-ca-file", "ca.crt",
            cwd=self.folder, env=os.environ | {"HOME": str(self.folder), "KUBECONFIG": os.devnull},
        )  # fmt: skip

    def pod_of(self, name):
        """Pod Security judges pods, so make the one that the Deployment would."""
        template = self.call(f"{APPS}/deployments/{name}")["spec"]["template"]
        template["metadata"]["generateName"] = f"{name}-"
        return self.call(f"{CORE}/pods", template)


def any_object_definition(kind):
    group, plural = "monitoring.coreos.com", f"{kind.lower()}s"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    version = {"name": "v1", "served": True, "storage": True, "schema": schema}
    spec = {"group": group, "scope": "Namespaced", "names": {"kind": kind, "plural": plural}}
    return {"metadata": {"name": f"{plural}.{group}"}, "spec": spec | {"versions": [version]}}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder, authority = tmp_path_factory.mktemp("cluster"), trustme.CA()
    leaf, store, peers, port = (
        authority.issue_cert("127.0.0.1"),
        free_port(),
        free_port(),
        free_port(),
    )
    authority.cert_pem.write_to_path(folder / "ca.crt")
    leaf.cert_chain_pems[0].write_to_path(folder / "tls.crt")
    leaf.private_key_pem.write_to_path(folder / "tls.key")
    (folder / "tokens.csv").write_text(f"{ADMIN},admin,admin,system:masters\n")
    etcd = f"http://127.0.0.1:{store}"
    with contextlib.ExitStack() as stack:
        stack.enter_context(running(
            "etcd", "--listen-client-urls", etcd, "--advertise-client-urls", etcd,
            "--listen-peer-urls", f"http://127.0.0.1:{peers}", folder=folder,
        ))  # fmt: skip
        wait_until(lambda: is_listening(store))
        stack.enter_context(running(
            "kube-apiserver", f"--etcd-servers={etcd}", f"--secure-port={port}",
            "--bind-address=127.0.0.1", "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none", "--service-cluster-ip-range=10.0.0.0/24",
            "--tls-cert-file=tls.crt", "--tls-private-key-file=tls.key",
            "--token-auth-file=tokens.csv", "--service-account-issuer=tests",
            "--service-account-key-file=tls.key", "--service-account-signing-key-file=tls.key",
            folder=folder,
        ))  # fmt: skip
        cluster = Cluster(folder, port, authority)
        wait_until(cluster.is_up)
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        cluster.call("/api/v1/namespaces", {"metadata": {"name": "robots", "labels": labels}})
        for kind in ("ServiceMonitor", "PrometheusRule"):
            cluster.call(
                "/apis/apiextensions.k8s.io/v1/customresourcedefinitions",
                any_object_definition(kind),
            )
        files = {name: (folder / name).read_text() for name in ("ca.crt", "tls.crt", "tls.key")}
        cluster.call(f"{CORE}/secrets", {"metadata": {"name": "certificate"}, "stringData": files})
        yield cluster


def test_a_checkpoint_is_enough_and_the_token_survives_an_upgrade(cluster):
    cluster.helm("install", "arms", {"checkpoint": "lab/towel"})
    secret, pod = (
        cluster.call(f"{CORE}/secrets/arms-pi0-serve-tokens"),
        cluster.pod_of("arms-pi0-serve"),
    )
    (container,) = pod["spec"]["containers"]
    assert container["resources"]["limits"] == {"nvidia.com/gpu": "1"}
    assert "--policy-name=arms" in container["args"]
    assert f"-t {container['image']} " in (CHART.parents[1] / "docker/Dockerfile").read_text()

    cluster.helm("upgrade", "arms", {"checkpoint": 'gs://runs/"a": $(HOME)', "replicas": 3})
    assert cluster.call(f"{CORE}/secrets/arms-pi0-serve-tokens")["data"] == secret["data"]
    upgraded = cluster.pod_of("arms-pi0-serve")["spec"]
    assert upgraded["containers"][0]["args"][0] == '--checkpoint=gs://runs/"a": $$(HOME)'

    cluster.helm("upgrade", "arms", {"checkpoint": "demo", "autoscaling": {"enabled": True}})
    assert cluster.call(f"{APPS}/deployments/arms-pi0-serve")["spec"]["replicas"] == 3
    rotated = secret | {"data": {"tokens": base64.b64encode(b"another").decode()}}
    cluster.call(f"{CORE}/secrets/arms-pi0-serve-tokens", rotated, "PUT")
    cluster.helm("rollback", "arms", None)
    assert cluster.call(f"{CORE}/secrets/arms-pi0-serve-tokens")["data"] == rotated["data"]

    upgraded["containers"][0]["securityContext"]["allowPrivilegeEscalation"] = True
    with pytest.raises(RuntimeError, match="violates PodSecurity"):
        cluster.call(f"{CORE}/pods", {"metadata": {"name": "control"}, "spec": upgraded})


def write_as_the_kubelet_does(place, files):
    """Each file is a link through `..data`, which is swapped to change them all at once."""
    version = Path(tempfile.mkdtemp(prefix="..", dir=place))
    for name, text in files.items():
        (version / name).write_text(text)
    (place / "..next").symlink_to(version.name)
    (place / "..next").replace(place / "..data")
    for name in files.keys() - {each.name for each in place.iterdir()}:
        (place / name).symlink_to(f"..data/{name}")


def mount_volumes(cluster, pod, folder):
    volumes = {volume["name"]: volume for volume in pod["volumes"]}
    for mount in pod["containers"][0]["volumeMounts"]:
        place, volume, files = folder / mount["mountPath"][1:], volumes[mount["name"]], {}
        assert "subPath" not in mount  # it would never be updated
        place.mkdir(parents=True, exist_ok=True)
        if "secret" in volume:
            stored = cluster.call(f"{CORE}/secrets/{volume['secret']['secretName']}")["data"]
            files = {name: base64.b64decode(value).decode() for name, value in stored.items()}
        elif "configMap" in volume:
            files = cluster.call(f"{CORE}/configmaps/{volume['configMap']['name']}")["data"]
        write_as_the_kubelet_does(place, files)


def test_with_every_option_the_container_starts_and_its_probes_pass(cluster, tmp_path):
    cluster.helm("install", "pi0-serve", EVERYTHING)
    pod = cluster.pod_of("pi0-serve")["spec"]
    mount_volumes(cluster, pod, tmp_path)
    (container,) = pod["containers"]
    flags = [image.under(tmp_path, argument) for argument in container["args"]]
    variables = image.environment(tmp_path) | {e["name"]: e["value"] for e in container["env"]}
    checked = subprocess.check_output([*COMMAND, *flags, "--check"], env=variables, cwd=tmp_path)
    assert re.search(rb"num_steps +4 ", checked)

    ports = {port["name"]: port["containerPort"] for port in container["ports"]}
    defaults = Settings(checkpoint="any")
    assert ports == {"grpc": defaults.port, "metrics": defaults.metrics_port, "openpi": 8000}
    on_loopback = "--host=127.0.0.1", "--openpi-port=0"
    with ServerProcess(*flags, *on_loopback, env=variables) as server:
        for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
            request = container[probe]["httpGet"]
            assert (
                request["port"] == "metrics" and http_get(server.http + request["path"])[0] == 200
            )
        files = Path(cluster.folder)
        tls = {"ca": files / "ca.crt", "certificate": files / "tls.crt", "key": files / "tls.key"}
        with (
            pytest.raises(Unauthorized),
            PolicyClient(server.address, credentials=Credentials(**tls)) as client,
        ):
            client.describe()
        credentials, robot = (
            Credentials(token_file=tmp_path / "etc/pi0/tokens/tokens", **tls),
            SimulatedRobot(0),
        )
        with PolicyClient(server.address, credentials=credentials) as client:
            assert client.infer(robot.frames(), robot.joints(), robot.task).actions.shape == (50, 3)
            assert client.describe().rtc_mode == "trained"
        operator = tls | {"token-file": tmp_path / "etc/pi0/operators/tokens"}
        assert (
            ctl.main(["robots", server.address, *(f"--{k}={v}" for k, v in operator.items())]) == 0
        )

    monitoring = "/apis/monitoring.coreos.com/v1/namespaces/robots"
    wanted = cluster.call(f"{monitoring}/servicemonitors/pi0-serve")["spec"]["selector"][
        "matchLabels"
    ]
    services = cluster.call(f"{CORE}/services")["items"]
    (scraped,) = (
        s["metadata"] for s in services if wanted.items() <= s["metadata"].get("labels", {}).items()
    )
    rules = cluster.call(f"{monitoring}/prometheusrules/pi0-serve")["spec"]
    assert all(f'job="{scraped["name"]}"' in rule["expr"] for rule in rules["groups"][0]["rules"])
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump(rules))
    run("promtool", "check", "rules", tmp_path / "rules.yaml")
    dashboards = cluster.call(f"{CORE}/configmaps/pi0-serve-dashboards")["data"]
    assert [json.loads(text)["panels"] for text in dashboards.values()] == [
        json.loads(file.read_text())["panels"] for file in sorted(CHART.glob("files/dashboards/*"))
    ]


def test_a_running_server_follows_upgrades_and_its_pod_stays(cluster, tmp_path):
    def deployment():
        return cluster.call(f"{APPS}/deployments/live-pi0-serve")["spec"]

    def upgrade(settings, *expected):
        cluster.helm("upgrade", "live", {}, "--reuse-values", "--set", settings)
        assert deployment() == installed
        mount_volumes(cluster, pod, tmp_path)
        wait_until(lambda: sorted((n, role) for n, _, role in loaded(server.http)) == [*expected])
        return {role: fingerprint for _, fingerprint, role in loaded(server.http)}

    cluster.helm("install", "live", {"gpu": False, "policies": {"fold": {"checkpoint": "demo"}}})
    installed = deployment()
    pod = installed["template"]["spec"]
    mount_volumes(cluster, pod, tmp_path)
    flags = [image.under(tmp_path, argument) for argument in pod["containers"][0]["args"]]
    with ServerProcess(*flags, "--host=127.0.0.1") as server:
        canary = "checkpoint=demo", "share=0.1", "recipe.rtc_max_guidance_weight=2.5"
        settings = ",".join(f"policies.fold.canary.{setting}" for setting in canary)
        fingerprints = upgrade(settings, ("fold", "canary"), ("fold", "current"))
        assert fingerprints["canary"] != fingerprints["current"]
        assert re.search(r"canary_share.* 0\.1\n", http_get(f"{server.http}/metrics")[1])
        upgrade("policies.fold.canary=", ("fold", "current"))
        upgrade(r"policies.fold=,policies.v1\.2.checkpoint=demo", ("v1.2", "current"))


def test_ordinary_settings_reach_the_pod_and_the_service(cluster):
    cluster.helm("install", "ordinary", ORDINARY)
    pod = cluster.pod_of("ordinary")
    labels, spec = pod["metadata"]["labels"], pod["spec"]
    assert {
        "team": "arms",
        "floor": "2",
        "app.kubernetes.io/name": "pi0-serve",
    }.items() <= labels.items()
    assert pod["metadata"]["annotations"]["prometheus.io/scrape"] == "true"
    for key in ("priorityClassName", "imagePullSecrets", "dnsConfig"):
        assert spec[key] == ORDINARY[key]
    spread_over = spec["topologySpreadConstraints"][0]["labelSelector"]["matchLabels"]
    assert spread_over and spread_over.items() <= labels.items()
    assert spec["serviceAccountName"] == "shared" and spec["securityContext"]["runAsUser"] == 1000
    (container,) = spec["containers"]
    assert container["image"] == f"pi0-serve:20270104@{DIGEST}"
    assert "--policy-name=fold" in container["args"] and container["envFrom"] == ORDINARY["envFrom"]
    assert ORDINARY["extraVolumeMounts"][0] in container["volumeMounts"]
    assert container["securityContext"]["readOnlyRootFilesystem"] is False
    service = cluster.call(f"{CORE}/services/ordinary")["spec"]
    assert [port["nodePort"] for port in service["ports"]] == [30051, 30080]
    assert service["externalTrafficPolicy"] == "Local"
