"""A real server, and a page in the Chromium on PATH. STANDFAST names the binary."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import urllib.parse
import urllib.request

import pytest
from playwright.sync_api import expect, sync_playwright

MODEL = "synthetic:tiny"
# Only so that a failing test ends.
PATIENCE_MS = 60_000


class Server:
    def __init__(self, state_dir):
        self.state_dir = state_dir
        self.start("127.0.0.1:0")

    def start(self, admin_address):
        command = [os.environ["STANDFAST"], "serve", "--model", MODEL, "--device", "cpu", "--threads", "1"]
        command += ["--listen", "127.0.0.1:0", "--admin-listen", admin_address, "--state-dir", self.state_dir]
        # A reply without an end must outlast its test, and so must the processes that have lost their keeper.
        config = self.state_dir / "standfast.toml"
        config.write_text('cpu_kernels = "portable"\nlimits.keeper_grace = "1h"\n')
        command += ["--config", config]
        self.command = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        banner = ""
        while "\ncurl " not in banner:
            line = self.command.stdout.readline()
            assert line, "the server did not start"
            banner += line
        self.public_url = re.search(r"(http://\S+)/v1", banner)[1]
        self.url = re.search(r"Console at (\S+)", banner)[1]
        self.token = (self.state_dir / "admin.token").read_text()

    def stop(self):
        self.command.terminate()
        self.command.communicate()
        assert self.command.returncode == 0

    @contextlib.contextmanager
    def unwatched_keeper(self):
        """Freezes the command, which would replace a keeper at once."""
        self.command.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.command.send_signal(signal.SIGCONT)

    def link(self):
        command = [os.environ["STANDFAST"], "console", "--state-dir", self.state_dir]
        return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.strip()

    def admin(self, method, path, body=None):
        return call(method, urllib.parse.urljoin(f"{self.url}admin/", path), self.token, body)

    def add_tenant(self, name, **terms):
        """Returns a key of its own."""
        path = "tenants/" + urllib.parse.quote(name, safe="")
        self.admin("PUT", path, terms)
        return self.admin("POST", f"{path}/keys")["key"]

    def spend(self, key, tokens):
        body = {"prompt": [1], "max_tokens": tokens - 1, "ignore_eos": True}
        call("POST", f"{self.public_url}/v1/completions", key, body)

    def pid(self, role):
        return next(process["pid"] for process in self.admin("GET", "status")["processes"] if process["role"] == role)

    def kill(self, role):
        pid = self.pid(role)
        os.kill(pid, signal.SIGKILL)
        return pid


def call(method, url, key, body):
    headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
    request = urllib.request.Request(url, json.dumps(body).encode() if body else None, headers, method=method)
    with urllib.request.urlopen(request) as response:
        return json.load(response)


@pytest.fixture
def server(tmp_path):
    server = Server(tmp_path)
    yield server
    server.stop()


@pytest.fixture(scope="session")
def browser():
    path = shutil.which("chromium")
    assert path, "these tests need `chromium` on PATH"
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-quic"])


@pytest.fixture
def context(browser, server):
    """Closed before the server, which would wait for its streams."""
    with browser.new_context() as context:
        context.set_default_timeout(PATIENCE_MS)
        yield context


@pytest.fixture
def page(context):
    """Fails its test on any uncaught error or breach of the Content-Security-Policy."""
    page, mishaps = context.new_page(), []
    page.on("pageerror", lambda error: mishaps.append(error.message))
    page.expose_function("reportViolation", lambda directive: mishaps.append(directive))
    page.add_init_script(
        "addEventListener('securitypolicyviolation', event => reportViolation(event.violatedDirective))"
    )
    yield page
    assert mishaps == []
