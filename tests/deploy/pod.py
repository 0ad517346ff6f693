"""Runs a rendered pod's command as a plain process: its volumes are in a folder, and its ports are free ones."""

import contextlib
import functools
import os
import re
import ssl
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from support import PATIENCE_S, Json, Reply, free_ports, of_kind, request, wait_for, workloads

# By each Secret's name and key.
SECRETS = {
    "metrics": {"token": "a-token-for-the-metrics"},
    "nodes": {"token": "a-token-for-the-nodes-that-is-long-enough"},
}


class Surroundings(NamedTuple):
    # By the names of their Services.
    peers: dict[str, "Pod"]
    secrets: dict[str, dict[str, str]]


ALONE = Surroundings({}, SECRETS)


class Release(NamedTuple):
    manifests: list[Json]
    fronts: tuple["Pod", "Pod"]
    worker: "Pod"


class Pod:
    def __init__(self, manifests: list[Json], name: str, root: Path, around: Surroundings) -> None:
        spec = workloads(manifests)[name]["spec"]["template"]["spec"]
        (self.container,), self.root, self.around = spec["containers"], root, around
        self.ports = dict(zip([8000, 8001], free_ports(2), strict=True))
        self.mounts = {mount["name"]: mount["mountPath"] for mount in self.container["volumeMounts"]}
        for path in self.mounts.values():
            Path(f"{root}{path}").mkdir(parents=True)
        for volume in spec["volumes"]:
            for source in volume.get("projected", {}).get("sources", []):
                for file, text in self.files_of(source, manifests).items():
                    path = Path(f"{root}{self.mounts[volume['name']]}/{file}")
                    path.write_text(text)
                    path.chmod(volume["projected"]["defaultMode"])
        certificate = Path(f"{root}/etc/standfast/tls.crt")
        self.tls = ssl.create_default_context(cafile=certificate) if certificate.exists() else None
        self.environment = {"PATH": f"{Path(os.environ['STANDFAST']).parent}:{os.environ['PATH']}"}
        self.environment |= {variable["name"]: self.value_of(variable) for variable in self.container["env"]}
        command = [os.environ["STANDFAST"], *map(self.localize, self.container["args"])]
        self.process = subprocess.Popen(command, env=self.environment, cwd=root)

    def value_of(self, variable: Json) -> str:
        if "value" in variable:
            return self.localize(variable["value"])
        secret = variable["valueFrom"]["secretKeyRef"]
        return self.around.secrets[secret["name"]][secret["key"]]

    def files_of(self, source: Json, manifests: list[Json]) -> dict[str, str]:
        if "configMap" in source:
            return dict(of_kind(manifests, "ConfigMap")[source["configMap"]["name"]]["data"])
        secret = self.around.secrets[source["secret"]["name"]]
        return {item["path"]: secret[item["key"]] for item in source["secret"]["items"]}

    def localize(self, word: str) -> str:
        for name, peer in self.around.peers.items():
            if word.endswith(f"={name}:8000"):
                return word.replace(f"{name}:8000", f"localhost:{peer.ports[8000]}")
        word = re.sub(r":(800[01])$", lambda port: f":{self.ports[int(port[1])]}", word)
        return re.sub("|".join(self.mounts.values()), lambda path: f"{self.root}{path[0]}", word)

    def address(self, port_name: str) -> str:
        (number,) = (port["containerPort"] for port in self.container["ports"] if port["name"] == port_name)
        return f"127.0.0.1:{self.ports[number]}"

    def ask(self, path: str, token: str = "", body: Json | None = None, port: str = "http") -> Reply:
        return request(f"{'https' if self.tls else 'http'}://{self.address(port)}{path}", token, body, self.tls)

    def execute(self, command: list[str]) -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            list(map(self.localize, command)), env=self.environment, capture_output=True, text=True, check=False
        )

    def issue_key(self, tenant: str) -> str:
        issued = self.execute(["standfast", "key", "issue", tenant, "--admin-listen", "127.0.0.1:8001"])
        assert issued.returncode == 0, issued.stderr
        return issued.stdout.strip()

    def passes(self, probe_name: str) -> bool:
        probe = self.container[probe_name]
        if "exec" in probe:
            return self.execute(probe["exec"]["command"]).returncode == 0
        assert probe["httpGet"]["scheme"] == ("HTTPS" if self.tls else "HTTP")
        return self.ask(probe["httpGet"]["path"], port=probe["httpGet"]["port"]).status == 200


@contextlib.contextmanager
def start(
    manifests: list[Json], name: str, folder: Path, around: Surroundings = ALONE, until: str = "readinessProbe"
) -> Iterator[Pod]:
    pod = Pod(manifests, name, folder / name, around)
    try:
        for probe in ["startupProbe", until]:
            wait_for(probe, functools.partial(pod.passes, probe), pod.process)
        yield pod
    finally:
        pod.process.terminate()
        pod.process.wait(PATIENCE_S)
