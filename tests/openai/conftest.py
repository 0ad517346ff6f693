"""A real server with a real chat model and a real encoder. STANDFAST names the binary."""

import json
import os
import re
import signal
import subprocess
import time
import urllib.request

import openai
import pytest
from examples import ENCODER, MODEL


class Server:
    def __init__(self, banner):
        self.url, self.status_url = re.findall(r"http://\S+", banner)[:2]
        self.client = openai.OpenAI(base_url=self.url, api_key="key", max_retries=0)

    def status(self):
        with urllib.request.urlopen(self.status_url) as response:
            return json.load(response)

    def kill(self, role):
        """Kills the gateway or the chat model's executor, and returns once that has been made good."""
        status, model = self.status(), MODEL if role == "executor" else None
        pid = next(each["pid"] for each in status["processes"] if (each["role"], each.get("model")) == (role, model))
        os.kill(pid, signal.SIGKILL)
        deadline = time.monotonic() + 300
        while len(self.status()["recoveries"]) == len(status["recoveries"]):
            assert time.monotonic() < deadline, "the recovery was never recorded"
            time.sleep(0.01)


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("standfast")
    config = folder / "standfast.toml"
    config.write_text('listen = "127.0.0.1:0"\nadmin_listen = "127.0.0.1:0"\n[[tenants]]\nname = "a"\nkeys = ["key"]\n')
    command = [os.environ["STANDFAST"], "serve", "--model", MODEL, "--config", config, "--state-dir", folder]
    command += ["--weight-cache", folder / "weights"]
    command += ["--model", ENCODER, "--device", "cpu"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as keeper:
        try:
            banner = ""
            while "\ncurl " not in banner:
                line = keeper.stdout.readline()
                assert line, "the server did not start"
                banner += line
            yield Server(banner)
        finally:
            keeper.terminate()
    assert keeper.returncode == 0
