"""The official OpenAI client, and the Node one."""

import json
import subprocess
from pathlib import Path
from typing import Literal

import openai
import pydantic
import pytest
from examples import CAPITAL, ENCODER, FUNCTION, MODEL, SENTENCES, WEATHER


class Weather(pydantic.BaseModel):
    city: str
    unit: Literal["celsius", "fahrenheit"]


def test_models_chats_and_completions(server):
    assert [model.id for model in server.client.models.list()] == [MODEL, ENCODER]
    assert server.client.models.retrieve(MODEL).id == MODEL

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
                server.kill("executor")
        return chunks

    story()  # So that both of the others find the prompt in the cache.
    undisturbed = story()
    assert undisturbed[-1]["usage"]["prompt_tokens_details"]["cached_tokens"] == 32
    assert undisturbed[-1]["usage"]["completion_tokens"] == 150
    assert story(kill_at=5) == undisturbed
    assert server.status()["models"][0]["loads"] == 1


def test_a_tool_is_called_and_its_result_is_read(server):
    asking = {"model": MODEL, "temperature": 0, "tools": [openai.pydantic_function_tool(Weather)], "max_tokens": 80}
    named = {"type": "function", "function": {"name": "Weather"}}
    choice = server.client.chat.completions.parse(messages=WEATHER, tool_choice=named, **asking).choices[0]
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, call.function.parsed_arguments) == (
        "tool_calls",
        Weather(city="Paris", unit="celsius"),
    )

    with server.client.chat.completions.stream(messages=WEATHER, tool_choice=named, **asking) as stream:
        deltas = [event.arguments_delta for event in stream if event.type == "tool_calls.function.arguments.delta"]
    assert len(deltas) > 3 and "".join(deltas) == call.function.arguments

    messages = [*WEATHER, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "It is 21 degrees."}]
    reply = server.client.chat.completions.create(messages=messages, tool_choice="none", **asking)
    assert "21" in reply.choices[0].message.content


def test_parsed_output(server):
    reply = server.client.chat.completions.parse(model=MODEL, messages=WEATHER, response_format=Weather, temperature=0)
    assert "Paris" in reply.choices[0].message.parsed.city
    with pytest.raises(openai.LengthFinishReasonError):
        server.client.chat.completions.parse(model=MODEL, messages=WEATHER, response_format=Weather, max_tokens=3)


def test_embeddings(server):
    cat, kitten, rates = (
        each.embedding for each in server.client.embeddings.create(model=ENCODER, input=SENTENCES).data
    )
    near, far = (sum(a * b for a, b in zip(cat, other, strict=True)) for other in (kitten, rates))
    assert near > 0.5 > far
    floats = server.client.embeddings.create(model=ENCODER, input=SENTENCES[0], encoding_format="float")
    assert floats.data[0].embedding == pytest.approx(cat)


def test_responses(server):
    responses, asking = server.client.responses, {"model": MODEL, "temperature": 0, "max_output_tokens": 80}
    reply = responses.create(input=CAPITAL[0]["content"], **asking)
    assert type(reply).model_validate(reply.to_dict()).output_text == "The capital of France is Paris."
    assert (reply.status, reply.usage.input_tokens, reply.usage.output_tokens) == ("completed", 37, 8)
    with responses.stream(input=CAPITAL, **asking) as stream:
        assert (
            "".join(event.delta for event in stream if event.type == "response.output_text.delta") == reply.output_text
        )
        assert stream.get_final_response().output_text == reply.output_text
    assert "Paris" in responses.parse(input=WEATHER, text_format=Weather, **asking).output_parsed.city

    tools, named = [{"type": "function", **FUNCTION}], {"type": "function", "name": "get_weather"}
    with responses.stream(input=WEATHER, tools=tools, tool_choice=named, **asking) as stream:
        [call] = stream.get_final_response().output
    assert json.loads(call.arguments) == {"city": "Paris", "unit": "celsius"}
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "It is 21 degrees."}
    assert "21" in responses.create(input=[*WEATHER, call, result], **asking).output_text


def test_stored_and_background_responses(server):
    responses, asking = server.client.responses, {"model": MODEL, "temperature": 0, "max_output_tokens": 20}
    first = responses.create(input=CAPITAL, **asking)
    assert responses.retrieve(first.id) == first
    with responses.create(input="Why?", previous_response_id=first.id, background=True, stream=True, **asking) as cut:
        created = next(cut)
    *rest, last = responses.retrieve(created.response.id, stream=True, starting_after=created.sequence_number)
    assert [event.sequence_number for event in [*rest, last]] == list(range(1, len(rest) + 2))
    assert responses.cancel(created.response.id) == last.response
    items = list(responses.input_items.list(last.response.id, order="asc", limit=2))
    assert [item.content[0].text for item in items] == [CAPITAL[0]["content"], first.output_text, "Why?"]
    responses.delete(first.id)
    with pytest.raises(openai.NotFoundError):
        responses.retrieve(first.id)


def test_the_node_client(server):
    subprocess.run(["node", Path(__file__).with_name("client.cjs"), server.url, MODEL, ENCODER], check=True)
