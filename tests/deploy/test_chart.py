"""The chart, as Helm and a real kube-apiserver judge it."""

import os
from collections.abc import Iterator
from pathlib import Path

import cluster as clusters
import pytest
import yaml
from cluster import Cluster
from support import Json, helm, of_kind, render, workloads

SECRETS = {"store": "store", "nodeToken": "nodes", "metricsToken": "metrics", "huggingFace": "123"}
SCALED = {"secrets": SECRETS, "autoscaling": {"enabled": True}, "podMonitor": {"enabled": True, "labels": {"a": "b"}}}
POOL = {"inferencePool": {"enabled": True, "picker": {"name": "picker"}}}
EXTRAS = {
    "annotations": {"a": "b"},
    "nodeSelector": {"gpu": "h100"},
    "tolerations": [{"key": "nvidia.com/gpu", "operator": "Exists"}],
    "env": [{"name": "STANDFAST_LOG", "value": "standfast=debug"}],
    "volumes": [{"name": "models", "persistentVolumeClaim": {"claimName": "models"}}],
    "volumeMounts": [{"name": "models", "mountPath": "/models"}],
}
CASES: dict[str, Json] = {
    "least": {},
    "servers": SCALED | POOL | {"server": {"gpus": 2, "pod": EXTRAS, "storage": {"className": "fast"}}},
    "fronts": SCALED | {"mode": "fronts", "worker": {"pod": EXTRAS}, "imagePullSecrets": [{"name": "pull"}]},
    "tls": {
        "plainHttp": False,
        "secrets": SECRETS | {"tls": "tls", "storeCa": "ca"},
        "service": {"type": "LoadBalancer"},
        "podMonitor": {"enabled": True, "serverName": "llm.example"},
    },
    "open": {
        "noAuth": True,
        "plainHttp": False,
        "listenHost": "[::]",
        "server": {"replicas": 3, "gpus": 0, "resources": None},
    },
}
# Other projects define these. CRD_FILES may name their definitions, with colons between them.
CUSTOM_KINDS = ["InferencePool", "PodMonitor"]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Cluster]:
    with clusters.start(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster


def pod_of(name: str, workload: Json) -> Json:
    """As its controller would make it. The API server checks pods more closely than their templates."""
    metadata, spec = (workload["spec"]["template"][part] for part in ["metadata", "spec"])
    claims = [claim["metadata"]["name"] for claim in workload["spec"].get("volumeClaimTemplates", [])]
    volumes = spec["volumes"] + [{"name": claim, "persistentVolumeClaim": {"claimName": claim}} for claim in claims]
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": metadata | {"name": name},
        "spec": spec | {"volumes": volumes},
    }


@pytest.mark.parametrize("case", CASES)
def test_the_api_server_accepts_it_and_each_selector_finds_its_pods(cluster: Cluster, case: str) -> None:
    release = "a-release-with-the-longest-name-that-may-be-x"
    manifests = render(CASES[case], release)
    cluster.add_namespace(case)
    for manifest in manifests:
        if manifest["kind"] not in CUSTOM_KINDS:
            cluster.add(manifest, case)
    for name, workload in workloads(manifests).items():
        cluster.add(pod_of(name, workload), case)

    for manifest in manifests:
        name, spec = manifest["metadata"]["name"], manifest.get("spec", {})
        if selector := spec.get("selector") or spec.get("podSelector"):
            query = ",".join(f"{key}%3D{value}" for key, value in selector.get("matchLabels", selector).items())
            found = cluster.get(f"/api/v1/namespaces/{case}/pods?labelSelector={query}").json["items"]
            stateful_sets = of_kind(manifests, "StatefulSet")
            expected = workloads(manifests) if manifest["kind"] == "PodMonitor" else stateful_sets
            assert {pod["metadata"]["name"] for pod in found} == (set(expected) if name == release else {name})
        if target := spec.get("scaleTargetRef"):
            assert "replicas" not in of_kind(manifests, target["kind"])[target["name"]]["spec"]


@pytest.mark.skipif("CRD_FILES" not in os.environ, reason="CRD_FILES names no definitions")
def test_the_api_server_accepts_the_custom_resources(cluster: Cluster) -> None:
    for path in os.environ["CRD_FILES"].split(":"):
        assert cluster.create(yaml.safe_load(Path(path).read_text())).status == 201
    cluster.add_namespace("custom")
    for kind in CUSTOM_KINDS:
        (manifest,) = of_kind(render(CASES["servers"]), kind).values()
        assert cluster.create(manifest | {"spec": manifest["spec"] | {"selecter": {}}}, "custom").status == 400
        cluster.add(manifest, "custom")


def test_the_api_server_rejects_a_broken_manifest(cluster: Cluster) -> None:
    cluster.add_namespace("broken")
    breakages: list[tuple[Json, int, str]] = [
        ({"readynessProbe": {}}, 400, "unknown field"),
        ({"resources": {"limits": {"nvidia.com/gpu": "500m"}}}, 422, "must be an integer"),
        ({"lifecycle": {"preStop": {"sleep": {"seconds": 1000}}}}, 422, "terminationGracePeriodSeconds"),
        ({"securityContext": {}}, 403, "PodSecurity"),
    ]
    for change, status, cause in breakages:
        pod = pod_of("broken", workloads(render({}))["llm-server"])
        pod["spec"]["containers"][0].update(change)
        reply = cluster.create(pod, "broken")
        assert reply.status == status and cause in reply.text, reply.text


def test_only_those_that_compute_get_gpus_and_only_those_that_bill_get_the_store() -> None:
    def needs(workload: Json) -> tuple[int | None, list[str], bool]:
        (container,) = workload["spec"]["template"]["spec"]["containers"]
        devices = [word.removeprefix("--device=") for word in container["args"] if word.startswith("--device=")]
        has_store = any(variable["name"] == "STANDFAST_STORE" for variable in container["env"])
        return container["resources"].get("limits", {}).get("nvidia.com/gpu"), devices, has_store

    pods = workloads(render(CASES["fronts"]) + render(CASES["servers"]))
    assert {name: needs(workload) for name, workload in pods.items()} == {
        "llm-front": (None, [], True),
        "llm-worker": (1, ["cuda:0"], False),
        "llm-server": (2, ["cuda:0", "cuda:1"], True),
    }


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"image": ""}, "image"),
        ({"models": []}, "models"),
        ({"server": {"replica": 2}}, "replica"),
        ({"tenants": [{"name": "a", "keys": ["a-key-in-the-clear"]}]}, "sha256"),
        ({"tenants": []}, "noAuth"),
        ({"server": {"replicas": 2}}, "secrets.store"),
        ({"mode": "fronts", "noAuth": True}, "secrets.nodeToken"),
        ({"autoscaling": {"enabled": True}, "noAuth": True}, "secrets.metricsToken"),
        ({"autoscaling": {"minReplicas": 9}}, "maxReplicas"),
        ({"limits": {"drain_timeout": "1h"}}, "drain.timeoutSeconds"),
        ({"inferencePool": {"enabled": True}}, "picker.name"),
        ({"plainHttp": None}, "secrets.tls"),
        ({"plainHttp": None, "noAuth": True, "secrets": SECRETS}, "secrets.tls"),
        (SCALED | {"secrets": SECRETS | {"tls": "tls"}}, "podMonitor.serverName"),
        (CASES["fronts"] | POOL, "mode `servers`"),
    ],
)
def test_bad_values_are_refused_with_their_cause(values: Json, cause: str) -> None:
    refused = helm(values)
    assert refused.returncode != 0 and cause in refused.stderr, refused.stderr
