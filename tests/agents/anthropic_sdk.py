"""A tool call and its answer with Anthropic's Python SDK. The environment has the URL and the key."""

import sys
from pathlib import Path

import anthropic

client = anthropic.Anthropic(max_retries=0)
schema = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
request = {
    "model": sys.argv[1],
    "system": "You read notes for the user. " * 50,
    "tools": [{"name": "read", "input_schema": schema}],
    "thinking": {"type": "adaptive"},
    "messages": [{"role": "user", "content": sys.argv[2]}],
}
while True:
    with client.messages.stream(**request, max_tokens=1_000_000) as stream:
        message = stream.get_final_message()
    usage = message.usage
    assert client.messages.count_tokens(**request).input_tokens == usage.input_tokens + usage.cache_read_input_tokens
    if message.stop_reason != "tool_use":
        break
    thinking, call = message.content
    assert thinking.type == "thinking" and thinking.signature
    result = {"type": "tool_result", "tool_use_id": call.id, "content": Path(call.input["path"]).read_text()}
    request["messages"] += [{"role": "assistant", "content": message.content}, {"role": "user", "content": [result]}]
print(message.content[0].text)
