"""The chart's commands, configuration and probes, against the real binary on the CPU."""

import hashlib
import http.client
import json
import socket
import subprocess
from pathlib import Path

import pod as pods
from support import MODEL, PATIENCE_S, SHORT, render, request, wait_for

CPU = {"gpus": 0, "replicas": 1}


def test_a_server_serves_its_tenants_its_router_and_its_monitor(tmp_path: Path) -> None:
    name, digest = 'a "quoted" <name> \\ ü', "sha256:" + hashlib.sha256(b"key").hexdigest()
    values = {
        "server": CPU,
        "models": [{"source": MODEL, "name": name, "max_model_len": 512}],
        "tenants": [{"name": "acme", "keys": [digest], "weight": 0.5, "tokens_per_month": 5_000_000_000}],
        "secrets": {"metricsToken": "metrics"},
        "inferencePool": {"enabled": True, "picker": {"name": "picker"}},
    }
    with pods.start(render(values), "llm-server", tmp_path) as pod:
        assert [pod.ask("/v1/completions", key, SHORT | {"model": name}).status for key in ["key", ""]] == [200, 401]
        load = pod.ask("/metrics").text
        assert "\nvllm:num_requests_waiting 0\n" in load and "acme" not in load
        assert pod.ask("/metrics", port="admin").status == 401
        assert "acme" in pod.ask("/metrics", pods.SECRETS["metrics"]["token"], port="admin").text


def test_with_a_certificate_keys_and_the_metrics_token_travel_only_over_tls(tmp_path: Path) -> None:
    names = ["-subj", "/CN=llm", "-addext", "subjectAltName=IP:127.0.0.1", "-keyout", "tls.key", "-out", "tls.crt"]
    subprocess.run(["openssl", "req", "-x509", "-noenc", *names], cwd=tmp_path, check=True, capture_output=True)
    secrets = pods.SECRETS | {"tls": {name: (tmp_path / name).read_text() for name in ["tls.crt", "tls.key"]}}
    manifests = render({"server": CPU, "plainHttp": False, "secrets": {"tls": "tls", "metricsToken": "metrics"}})
    with pods.start(manifests, "llm-server", tmp_path, pods.Surroundings({}, secrets)) as pod:
        assert pod.ask("/v1/completions", pod.issue_key("main"), SHORT).status == 200
        assert "main" in pod.ask("/metrics", pods.SECRETS["metrics"]["token"], port="admin").text
        assert all("tls_required" in request(f"http://{pod.address(port)}/").text for port in ["http", "admin"])


def test_a_server_that_is_downloading_is_not_ready_but_alive(tmp_path: Path) -> None:
    with socket.create_server(("127.0.0.1", 0)) as silent_hub:
        silent_hub.settimeout(PATIENCE_S)
        endpoint = {"name": "HF_ENDPOINT", "value": f"http://127.0.0.1:{silent_hub.getsockname()[1]}"}
        manifests = render({"server": CPU | {"pod": {"env": [endpoint]}}, "models": [{"source": "some/model"}]})
        with pods.start(manifests, "llm-server", tmp_path, until="livenessProbe") as pod, silent_hub.accept()[0]:
            assert pod.passes("livenessProbe") and not pod.passes("readinessProbe")


def test_a_new_server_that_lacks_one_of_its_models_is_not_ready(tmp_path: Path) -> None:
    manifests = render({"server": CPU, "noAuth": True, "models": [{"source": MODEL}, {"source": "/no/such/folder"}]})
    with pods.start(manifests, "llm-server", tmp_path, until="livenessProbe") as pod:
        wait_for("the other model", lambda: pod.ask("/ready").status == 200, pod.process)
        assert not pod.passes("readinessProbe")


def test_a_server_without_a_free_connection_is_not_ready_but_alive(tmp_path: Path) -> None:
    values = {"server": CPU, "noAuth": True, "limits": {"max_connections": 1}}
    with pods.start(render(values), "llm-server", tmp_path) as pod:

        def crowd() -> bool:
            with socket.create_connection(("127.0.0.1", pod.ports[8000])) as client:
                # An idle connection would give way to the probe's.
                client.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n")
                return (
                    not pod.passes("readinessProbe")
                    and pod.passes("livenessProbe")
                    and not pod.passes("readinessProbe")
                )

        wait_for("a full port", crowd, pod.process)
    assert not pod.passes("livenessProbe")


def test_a_pod_that_is_ended_finishes_its_replies(tmp_path: Path) -> None:
    with pods.start(render({"server": CPU | {"publicMetrics": True}}), "llm-server", tmp_path) as pod:
        assert "vllm:" in pod.ask("/metrics").text
        body = SHORT | {"max_tokens": 2000, "stream": True, "stream_options": {"include_usage": True}}
        connection = http.client.HTTPConnection(pod.address("http"), timeout=PATIENCE_S)
        connection.request(
            "POST", "/v1/completions", json.dumps(body), {"Authorization": f"Bearer {pod.issue_key('main')}"}
        )
        reply = connection.getresponse()
        pod.process.terminate()
        *_, usage, end = (event.removeprefix("data: ") for event in reply.read().decode().strip().split("\n\n"))
        assert (json.loads(usage)["usage"]["completion_tokens"], end) == (2000, "[DONE]")
        assert pod.process.wait(PATIENCE_S) == 0


def test_fronts_share_their_keys_and_serve_through_a_worker(release: pods.Release) -> None:
    first, second = release.fronts
    key = first.issue_key("main")
    wait_for("the key at the other front", lambda: second.ask("/v1/models", key).status == 200, second.process)
    for front in release.fronts:
        reply = front.ask("/v1/completions", key, SHORT)
        assert reply.status == 200 and reply.json["usage"]["completion_tokens"] == 3, reply.text
    assert release.worker.ask("/v1/completions", key, SHORT).status == 401
