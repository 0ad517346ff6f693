"""Replies and events against OpenAI's own specification, where a copy lies beside the checkout."""

import json
from pathlib import Path

import jsonschema
import openai
import pytest
import yaml
from examples import CAPITAL, ENCODER, FUNCTION, MODEL, SENTENCES, WEATHER
from test_batches import line, run_batch

SPECIFICATION = Path(__file__).parents[3] / "shared/data/openai-openapi.yaml"
GREEDY = {"model": MODEL, "temperature": 0}
FORMAT = {"name": "weather", "schema": FUNCTION["parameters"]}
CALLING = {"tool_choice": "required", "parallel_tool_calls": False}


def modernize(node):
    """The file says that it is OpenAPI 3.1, but has the `nullable` of 3.0."""
    if isinstance(node, list):
        return [modernize(each) for each in node]
    if not isinstance(node, dict):
        return node
    modern = {key: modernize(value) for key, value in node.items()}
    return {"anyOf": [modern, {"type": "null"}]} if node.get("nullable") is True else modern


@pytest.fixture(scope="module")
def validate():
    if not SPECIFICATION.exists():
        pytest.skip("there is no ../shared/data/openai-openapi.yaml")
    schemas = yaml.load(SPECIFICATION.read_text(), yaml.CSafeLoader)["components"]["schemas"]
    # It has no schema for a chunk of /v1/completions, in which these two are null until the end.
    chunk = schemas["CompletionChunk"] = json.loads(json.dumps(schemas["CreateCompletionResponse"]))
    chunk["properties"]["choices"]["items"]["properties"]["finish_reason"]["nullable"] = True
    chunk["properties"]["usage"]["nullable"] = True
    components = {"schemas": modernize(schemas)}

    def validate(value, name):
        jsonschema.Draft202012Validator({"$ref": f"#/components/schemas/{name}", "components": components}).validate(
            value
        )

    return validate


def post(server, path, body):
    return server.client.post(path, body=body, cast_to=str)


def events(server, path, body):
    text = post(server, path, {**body, "stream": True, "stream_options": {"include_usage": True}})
    return [json.loads(line[6:]) for line in text.split("\n") if line.startswith("data: {")]


@pytest.mark.parametrize(
    "body",
    [
        {"messages": CAPITAL, "n": 2, "logprobs": True, "top_logprobs": 2},
        {"messages": CAPITAL, "max_tokens": 2},
        {"messages": WEATHER, "tools": [{"type": "function", "function": FUNCTION}], **CALLING},
        {"messages": WEATHER, "response_format": {"type": "json_schema", "json_schema": FORMAT}, "max_tokens": 20},
    ],
)
def test_chats(server, validate, body):
    validate(json.loads(post(server, "/chat/completions", GREEDY | body)), "CreateChatCompletionResponse")
    chunks = events(server, "/chat/completions", GREEDY | body)
    assert len(chunks) > 3
    for chunk in chunks:
        validate(chunk, "CreateChatCompletionStreamResponse")


def test_completions(server, validate):
    body = {**GREEDY, "prompt": ["1, 2,", "a, b,"], "max_tokens": 3, "logprobs": 2}
    validate(json.loads(post(server, "/completions", body)), "CreateCompletionResponse")
    chunks = events(server, "/completions", body)
    assert len(chunks) == 9
    for chunk in chunks:
        validate(chunk, "CompletionChunk")


@pytest.mark.parametrize(
    ("body", "last"),
    [
        ({"input": CAPITAL, "instructions": "Be brief.", "metadata": {"a": "b"}}, "completed"),
        ({"input": WEATHER, "tools": [{"type": "function", **FUNCTION}], **CALLING}, "completed"),
        (
            {"input": WEATHER, "text": {"format": {"type": "json_schema", **FORMAT}}, "max_output_tokens": 3},
            "incomplete",
        ),
    ],
)
def test_responses(server, validate, body, last):
    validate(json.loads(post(server, "/responses", GREEDY | body)), "Response")
    stream = events(server, "/responses", GREEDY | body)
    assert stream[-1]["type"] == f"response.{last}"
    for number, event in enumerate(stream):
        validate(event, "ResponseStreamEvent")
        assert event["sequence_number"] == number


def test_files_and_batches(server, validate):
    file, batch = run_batch(server.client, [line("a", max_tokens=1)])
    for path, name in [
        (f"/files/{file.id}", "OpenAIFile"),
        (f"/batches/{batch.id}", "Batch"),
        ("/files", "ListFilesResponse"),
        ("/batches", "ListBatchesResponse"),
    ]:
        validate(json.loads(server.client.get(path, cast_to=str)), name)
    validate(json.loads(server.client.delete(f"/files/{file.id}", cast_to=str)), "DeleteFileResponse")


def test_embeddings_models_and_errors(server, validate):
    reply = json.loads(post(server, "/embeddings", {"model": ENCODER, "input": SENTENCES}))
    validate(reply, "CreateEmbeddingResponse")
    with pytest.raises(jsonschema.ValidationError):
        validate({**reply, "usage": {}}, "CreateEmbeddingResponse")
    validate(json.loads(server.client.get("/models", cast_to=str)), "ListModelsResponse")
    validate(json.loads(server.client.get(f"/models/{MODEL}", cast_to=str)), "Model")
    with pytest.raises(openai.BadRequestError) as refusal:
        post(server, "/responses", GREEDY)
    validate(refusal.value.response.json(), "ErrorResponse")
