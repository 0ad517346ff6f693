"""Real agents and SDKs each call a tool and pass on the answer. scripts/check-agents installs and runs them."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import pytest
import scripted_model

HERE = Path(__file__).parent
MODEL, KEY, PROMPT = "scripted", "key", "What does note.txt say?"
CONFIG = """
listen = "127.0.0.1:0"
admin_listen = "127.0.0.1:0"
[limits]
hang_timeout = "1h"
[[models]]
name = "{model}"
source = "{folder}"
[[tenants]]
name = "a"
keys = ["{key}"]
"""
CODEX_CONFIG = """
model = "{model}"
model_provider = "standfast"
check_for_update_on_startup = false
analytics.enabled = false
features.plugins = false
[model_providers.standfast]
name = "standfast"
base_url = "{url}/v1"
env_key = "OPENAI_API_KEY"
"""
# Each one's command, and the call that the model makes.
AGENTS = {
    "claude-code": (["claude", "--print", "--model", MODEL], "Read", {"file_path": "note.txt"}),
    "codex": (["codex", "exec", "--skip-git-repo-check"], "exec_command", {"cmd": "cat note.txt"}),
    "ai-sdk": (["node", HERE / "ai_sdk.cjs", MODEL], "read", {"path": "note.txt"}),
    "anthropic-sdk": ([sys.executable, HERE / "anthropic_sdk.py", MODEL], "read", {"path": "note.txt"}),
}


def wait_for(what, condition):
    deadline = time.monotonic() + 120
    while not (found := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.002)
    return found


class Server:
    def __init__(self, banner, state):
        self.url, self.admin = re.findall(r"http://[\d.:]+", banner)[:2]
        self.state = state

    def get(self, path):
        token = (self.state / "admin.token").read_text().strip()
        request = urllib.request.Request(self.admin + path, headers={"Authorization": f"Bearer {token}"})
        with urllib.request.urlopen(request) as response:
            return response.read().decode()

    def pid(self, role, model=None):
        processes = json.loads(self.get("/admin/status"))["processes"]
        return next((each["pid"] for each in processes if (each["role"], each.get("model")) == (role, model)), None)

    def metric(self, name):
        return sum(map(float, re.findall(rf"^standfast_{name}(?:{{.*}})? (\S+)$", self.get("/metrics"), re.MULTILINE)))

    def bills(self):
        return json.loads(self.get("/admin/usage?by=request"))["requests"]

    def kill_gateway_in_stream(self):
        """Lets the executor run in short bursts, so that the first reply has begun and cannot end before the kill."""
        executor, gateway = self.pid("executor", MODEL), self.pid("gateway")

        def has_begun():
            os.kill(executor, signal.SIGCONT)
            time.sleep(0.01)
            os.kill(executor, signal.SIGSTOP)
            return self.metric("completion_tokens_total") > 20

        try:
            wait_for("a reply", has_begun)
            os.kill(gateway, signal.SIGKILL)
            wait_for("the next gateway", lambda: self.pid("gateway") not in (None, gateway))
            assert all(bill["outcome"] == "running" for bill in self.bills()), "the reply ended before the kill"
        finally:
            os.kill(executor, signal.SIGCONT)


@contextlib.contextmanager
def serve(folder):
    config, state = folder / "standfast.toml", folder / "state"
    config.write_text(CONFIG.format(model=MODEL, folder=folder / "model", key=KEY))
    command = [os.environ["STANDFAST"], "serve", "--config", config, "--state-dir", state, "--device", "cpu"]
    command += ["--weight-cache", folder / "weights", "--threads", "1", "--no-speculation"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as keeper:
        try:
            banner = ""
            while "\ncurl " not in banner:
                line = keeper.stdout.readline()
                assert line, "the server did not start"
                banner += line
            yield Server(banner, state)
        finally:
            keeper.terminate()


def environment(home, url):
    (home / ".codex").mkdir(parents=True)
    (home / ".codex/config.toml").write_text(CODEX_CONFIG.format(model=MODEL, url=url))
    return {
        "HOME": home,
        "PATH": f"{os.environ['NODE_PATH']}/.bin:{os.environ['PATH']}",
        "NODE_PATH": os.environ["NODE_PATH"],
        "ANTHROPIC_BASE_URL": url,
        "ANTHROPIC_API_KEY": KEY,
        "OPENAI_BASE_URL": f"{url}/v1",
        "OPENAI_API_KEY": KEY,
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    }


@pytest.mark.parametrize("kills", [False, True], ids=["undisturbed", "gateway-killed"])
@pytest.mark.parametrize("agent", AGENTS)
def test_an_agent_calls_a_tool_and_its_second_turn_is_a_cache_hit(tmp_path_factory, agent, kills):
    assert len(Path("/proc/net/route").read_text().splitlines()) <= 1, "agents must run with no network but loopback"
    (command, tool, arguments), folder = AGENTS[agent], tmp_path_factory.mktemp("a")
    scripted_model.write(folder / "model", tool, arguments)
    work = folder / "work"
    work.mkdir()
    (work / "note.txt").write_text(scripted_model.NOTE)
    with serve(folder) as server, open(folder / "output", "w") as output:
        wait_for("a standby", lambda: server.pid("standby"))
        variables = environment(folder / "home", server.url)
        with subprocess.Popen(
            [*command, PROMPT], cwd=work, env=variables, stdin=subprocess.DEVNULL, stdout=output
        ) as client:
            try:
                if kills:
                    server.kill_gateway_in_stream()
                assert client.wait(120) == 0
            finally:
                client.kill()
        # A third bill would be that of a retry.
        first, second = server.bills()
    talk = "".join(f" b{index}" for index in range(scripted_model.FILLER_TOKENS))
    assert (folder / "output").read_text().strip() == f"{talk} {scripted_model.ANSWER}".strip()
    assert first["outcome"] == second["outcome"] == "complete"
    print(f"{second['cached_tokens']} of the first turn's {first['prompt_tokens']} tokens were a cache hit")
    assert second["cached_tokens"] >= 0.9 * first["prompt_tokens"]
