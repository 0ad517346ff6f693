"""The official OpenAI client against a real model. STANDFAST names the binary."""

import json
import os
import re
import signal
import subprocess
import time
import urllib.request

import openai
import pytest

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CAPITAL = [{"role": "user", "content": "What is the capital of France?"}]


class Server:
    def __init__(self, banner):
        base_url, self.status_url = re.findall(r"http://\S+", banner)[:2]
        self.client = openai.OpenAI(base_url=base_url, api_key="key", max_retries=0)

    def status(self):
        with urllib.request.urlopen(self.status_url) as response:
            return json.load(response)

    def pid(self, role):
        return next(process["pid"] for process in self.status()["processes"] if process["role"] == role)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("standfast")
    config = folder / "standfast.toml"
    config.write_text('listen = "127.0.0.1:0"\nadmin_listen = "127.0.0.1:0"\n[[tenants]]\nname = "a"\nkeys = ["key"]\n')
    command = [os.environ["STANDFAST"], "serve", "--model", MODEL, "--config", config, "--state-dir", folder]
    command += ["--weight-cache", folder / "weights"]
    command += ["--device", "cpu"]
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


def test_models_chats_and_completions(server):
    assert [model.id for model in server.client.models.list()] == [MODEL]

    reply = server.client.chat.completions.create(model=MODEL, messages=CAPITAL, temperature=0, logprobs=True)
    reply = type(reply).model_validate(reply.to_dict())
    assert reply.choices[0].message.content == "The capital of France is Paris."
    assert (reply.choices[0].finish_reason, reply.usage.prompt_tokens, reply.usage.completion_tokens) == ("stop", 37, 8)

    reply = server.client.completions.create(model=MODEL, prompt="1, 2, 3,", temperature=0, stop=", 6", logprobs=2)
    reply = type(reply).model_validate(reply.to_dict())
    assert reply.choices[0].text == " 4, 5"
    assert reply.choices[0].logprobs.tokens[:2] == [" ", "4"]


def test_the_stream_helper_assembles_the_reply(server):
    with server.client.chat.completions.stream(model=MODEL, messages=CAPITAL, temperature=0) as stream:
        assert stream.get_final_completion().choices[0].message.content == "The capital of France is Paris."


def test_errors_become_the_clients_exceptions(server):
    with pytest.raises(openai.AuthenticationError):
        server.client.with_options(api_key="wrong").models.list()
    with pytest.raises(openai.NotFoundError):
        server.client.chat.completions.create(model="other", messages=CAPITAL)
    with pytest.raises(openai.BadRequestError) as refusal:
        server.client.chat.completions.create(model=MODEL, messages=CAPITAL, temperature=7)
    assert refusal.value.param == "temperature"


def test_killing_the_executor_in_mid_answer_changes_no_byte(server):
    def story(kill_at=None):
        chunks = []
        for chunk in server.client.chat.completions.create(
            model=MODEL,
            messages=[{"role": "user", "content": "Tell me a long story."}],
            seed=7,
            max_tokens=150,
            stream=True,
            stream_options={"include_usage": True},
            extra_body={"ignore_eos": True},
        ):
            chunks.append(type(chunk).model_validate(chunk.to_dict()).model_dump(include={"choices", "usage"}))
            if len(chunks) == kill_at:
                os.kill(server.pid("executor"), signal.SIGKILL)
        return chunks

    story()  # So that both of the others find the prompt in the cache.
    undisturbed = story()
    assert undisturbed[-1]["usage"]["prompt_tokens_details"]["cached_tokens"] == 32
    assert undisturbed[-1]["usage"]["completion_tokens"] == 150
    assert story(kill_at=5) == undisturbed

    deadline = time.monotonic() + 300
    while not server.status()["recoveries"]:
        assert time.monotonic() < deadline, "the recovery was never recorded"
        time.sleep(0.01)
    assert server.status()["models"][0]["loads"] == 1
