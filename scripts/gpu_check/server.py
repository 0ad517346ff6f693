"""Starts a server and talks to it."""

import json
import os
import re
import signal
import subprocess
import tempfile
import threading
import time
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
PATIENCE_S = 60

Findings = dict[str, Any]

http = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Skipped(Exception):
    """This machine lacks what a part needs."""


def require(condition: object, problem: str) -> None:
    if not condition:
        raise RuntimeError(problem)


def wait_for(what: str, probe: Callable[[], Any]) -> Any:
    deadline = time.monotonic() + PATIENCE_S
    while not (value := probe()):
        require(time.monotonic() < deadline, f"waited in vain for {what}")
        time.sleep(0.002)
    return value


@dataclass
class Setup:
    binary: Path
    is_soft: bool
    device: str = "cuda:0"
    quantize: str | None = None

    def model(self, source: str) -> str:
        """The software driver is far too slow for a real shape."""
        return "synthetic:tiny" if self.is_soft else source

    def timing(self, value: object) -> object:
        return "not measured on the software driver" if self.is_soft else value


@dataclass
class Server:
    url: str
    status_url: str
    folder: Path

    def status(self) -> Any:
        with http.open(self.status_url, timeout=PATIENCE_S) as response:
            return json.load(response)

    def process(self, role: str, model: str) -> Any:
        listed = self.status()["processes"]
        return next((process for process in listed if (process["role"], process["model"]) == (role, model)), None)

    def log(self) -> str:
        return (self.folder / "log").read_text(errors="replace")

    def mps_logs(self) -> dict[str, list[str]]:
        paths = sorted(self.folder.glob("mps/*/*.log*"))
        return {
            f"{path.parent.name}/{path.name}": path.read_text(errors="replace").splitlines()[-25:] for path in paths
        }

    def post(self, body: Findings) -> Any:
        return http.open(f"{self.url}/completions", json.dumps(body).encode(), timeout=PATIENCE_S)

    def complete(self, body: Findings) -> Any:
        with self.post(body) as response:
            return json.load(response)["choices"][0]


@dataclass
class Stream:
    """One streamed completion, read on a thread of its own. It has one event for each token."""

    server: Server
    body: Findings
    choices: list[Any] = field(default_factory=list)
    arrivals: list[float] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.sent = time.monotonic()
        self.thread = threading.Thread(target=self.read, daemon=True)
        self.thread.start()

    def read(self) -> None:
        with self.server.post({**self.body, "stream": True, "ignore_eos": True, "return_token_ids": True}) as response:
            for line in response:
                if b'"token_ids":[' in line and b'"token_ids":[]' not in line:
                    self.arrivals.append(time.monotonic())
                    self.choices.append(line.partition(b'"choices"')[2])

    def finish(self) -> "Stream":
        self.thread.join()
        require(len(self.choices) == self.body["max_tokens"], f"a stream ended after {len(self.choices)} tokens")
        return self


@contextmanager
def serve(
    setup: Setup, findings: Findings, models: dict[str, str], flags: Sequence[str] = (), wrapper: Sequence[str] = ()
) -> Iterator[Server]:
    """`models` has each source by its name. After a failure, the server's last words go into the findings."""
    with tempfile.TemporaryDirectory() as scratch, open(f"{scratch}/log", "a") as log:
        config = Path(scratch, "standfast.toml")
        entries = [f"[[models]]\nname='{name}'\nsource='{source}'\n" for name, source in models.items()]
        # A shortcut would flatter the speeds, and spare the kernels the work that is to be compared.
        config.write_text("no_speculation=true\nlimits={prefix_cache=0, weight_cache=0}\n" + "".join(entries))
        command = [*wrapper, str(setup.binary), "serve", "--device", setup.device, "--config", str(config), *flags]
        command += ["--quantize", setup.quantize] if setup.quantize else []
        command += ["--listen", "127.0.0.1:0", "--admin-listen", "127.0.0.1:0", "--state-dir", scratch]
        environment = {**os.environ, "STANDFAST_LOG": "standfast=debug"}
        launched = subprocess.Popen(command, stdout=log, stderr=log, env=environment)
        server, keeper = Server("", "", Path(scratch)), launched.pid
        try:
            while "\ncurl " not in server.log():
                require(launched.poll() is None, "the server did not start")
                time.sleep(0.02)
            server.url, server.status_url = re.findall(r"(?:Serving|Status at) (http://\S+)", server.log())
            keeper = server.status()["processes"][0]["pid"]
            yield server
        except BaseException:
            findings["log"] = server.log().splitlines()[-30:]
            raise
        finally:
            stop(launched, keeper)


def stop(launched: "subprocess.Popen[bytes]", keeper: int) -> None:
    """The keeper may be the child of a wrapper. The second signal cuts its drain short."""
    for patience_s in (3, 20):
        if launched.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(keeper, signal.SIGTERM)
        try:
            launched.wait(patience_s)
            return
        except subprocess.TimeoutExpired:
            continue
    launched.kill()
