"""Helm, HTTP and waiting. scripts/check-deploy puts the programs on PATH, and STANDFAST names the binary."""

import contextlib
import json
import socket
import ssl
import subprocess
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import yaml

DEPLOY = Path(__file__).parents[2] / "deploy"
MODEL = "synthetic:tiny"
SHORT: dict[str, Any] = {"prompt": [1, 2], "max_tokens": 3, "ignore_eos": True}
# Only so that a failing test ends.
PATIENCE_S = 120

Json = dict[str, Any]
T = TypeVar("T")


class Reply(NamedTuple):
    status: int
    text: str
    warning: str | None = None

    @property
    def json(self) -> Any:
        return json.loads(self.text)


def helm(values: Json, release: str = "llm") -> subprocess.CompletedProcess[str]:
    values = {"image": "standfast:test", "models": [{"source": MODEL}], "plainHttp": True} | values
    command = ["helm", "template", release, str(DEPLOY / "chart"), "--values", "-"]
    return subprocess.run(command, input=json.dumps(values), capture_output=True, text=True, check=False)


def render(values: Json, release: str = "llm") -> list[Json]:
    rendered = helm(values, release)
    assert rendered.returncode == 0, rendered.stderr
    return [manifest for manifest in yaml.safe_load_all(rendered.stdout) if manifest]


def of_kind(manifests: list[Json], *kinds: str) -> dict[str, Json]:
    return {manifest["metadata"]["name"]: manifest for manifest in manifests if manifest["kind"] in kinds}


def workloads(manifests: list[Json]) -> dict[str, Json]:
    return of_kind(manifests, "StatefulSet", "Deployment")


def request(url: str, token: str = "", body: Json | None = None, tls: ssl.SSLContext | None = None) -> Reply:
    """Its status is 0 if nothing answers."""
    headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {token}"} if token else {})
    asked = urllib.request.Request(url, json.dumps(body).encode() if body else None, headers)
    try:
        response = urllib.request.urlopen(asked, timeout=PATIENCE_S, context=tls)
    except urllib.error.HTTPError as error:
        response = error
    except OSError as error:
        return Reply(0, str(error))
    with response:
        return Reply(response.status, response.read().decode(), response.headers["Warning"])


def wait_for(what: str, look: Callable[[], T | None], process: subprocess.Popen[bytes]) -> T:
    deadline = time.monotonic() + PATIENCE_S
    while not (found := look()):
        assert process.poll() is None, f"{process.args!r} ended before {what}"
        assert time.monotonic() < deadline, f"{what} did not come"
        time.sleep(0.05)
    return found


def free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@contextlib.contextmanager
def running(command: Sequence[str], folder: Path) -> Iterator[subprocess.Popen[bytes]]:
    """For programs whose state is thrown away."""
    with subprocess.Popen(command, cwd=folder) as process:
        try:
            yield process
        finally:
            process.kill()
