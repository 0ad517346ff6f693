"""LangChain, over both of the APIs that it can use."""

import openai
import pydantic
import pytest
import tiktoken
from examples import ENCODER, FUNCTION, MODEL, SENTENCES, WEATHER
from langchain_openai import ChatOpenAI, OpenAIEmbeddings


class Place(pydantic.BaseModel):
    city: str


@pytest.mark.parametrize("use_responses_api", [False, True])
def test_chat_stream_tools_and_structured_output(server, use_responses_api):
    chat = ChatOpenAI(
        base_url=server.url,
        api_key="key",
        model=MODEL,
        temperature=0,
        max_tokens=80,
        use_responses_api=use_responses_api,
    )
    question, answer = "What is the capital of France?", "The capital of France is Paris."
    reply = chat.invoke(question)
    assert (reply.text, reply.usage_metadata["output_tokens"]) == (answer, 8)
    assert "".join(chunk.text for chunk in chat.stream(question)) == answer

    calling = chat.bind_tools([FUNCTION], tool_choice="get_weather")
    first, *rest = calling.stream(WEATHER)
    for message in (calling.invoke(WEATHER), sum(rest, first)):
        assert [call["args"] for call in message.tool_calls] == [{"city": "Paris", "unit": "celsius"}]
    assert "Paris" in chat.with_structured_output(Place).invoke(WEATHER).city


def test_embeddings(server):
    # Otherwise it sends the token ids of OpenAI's own tokenizer, which are refused.
    embeddings = OpenAIEmbeddings(base_url=server.url, api_key="key", model=ENCODER, check_embedding_ctx_length=False)
    assert embeddings.embed_documents(SENTENCES)[1] == embeddings.embed_query(SENTENCES[1])


def test_embeddings_at_their_defaults_are_refused_with_the_remedy(server, monkeypatch: pytest.MonkeyPatch) -> None:
    # OpenAI's vocabulary would be downloaded. These ids are as foreign to the model, and all lie within its range.
    ranks = {bytes([byte]): byte for byte in range(256)}
    encoding = tiktoken.Encoding("cl100k_base", pat_str=r"\s*\S+", mergeable_ranks=ranks, special_tokens={})
    monkeypatch.setattr(tiktoken, "get_encoding", lambda _: encoding)
    embeddings = OpenAIEmbeddings(base_url=server.url, api_key="key", model=ENCODER)
    with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
        embeddings.embed_documents(SENTENCES)
    with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
        embeddings.embed_query(SENTENCES[0])
