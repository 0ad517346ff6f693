"""Writes a checkpoint that recites a script: a call to a tool, and once it has the result, an answer.

No small model takes an agent's prompt or calls its tools reliably. This one reads a prompt byte by byte, so the prefix
cache sees every change in it. Its layer adds nothing, so each token decides the next, and its chat template picks the
first one.
"""

import itertools
import json
import random
import struct
from pathlib import Path
from typing import Any

NOTE = "The door code is 4711."
ANSWER = "I have read the note."
# Before its call and its answer it reasons and talks at length, so that a test has time to kill the gateway.
FILLER_TOKENS = 2000
WIDTH = 64
CALLING, ANSWERING, END = "<|calling|>", "<|answering|>", "<|end|>"

# Like Qwen3.5's, it takes a system message only at the start.
TEMPLATE = """
{#- <tool_call> <think> -#}
{%- for message in messages %}
    {{- raise_exception('A system message must be first.') if message.role == 'system' and not loop.first }}
    {{- message.role }}: {{ message.content }}{{ tools | tojson if tools and loop.first }}
    {%- for call in message.tool_calls %}{{ call.function | tojson }}{% endfor %}<|end|>
{%- endfor %}
{%- set results = messages | selectattr('role', 'eq', 'tool') | map(attribute='content') | join %}
{{- raise_exception('The result lacks the note: ' ~ results) if results and note not in results }}
{{- '<|answering|>' if results else '<|calling|>' }}"""


def write(folder: Path, tool: str, arguments: dict[str, Any]) -> None:
    call = f"<tool_call>\n{json.dumps({'name': tool, 'arguments': arguments})}\n</tool_call>"
    thoughts, talk = ([f" {letter}{index}" for index in range(FILLER_TOKENS)] for letter in "ab")
    chains = [[CALLING, "<think>", *thoughts, "</think>", call, END], [ANSWERING, *talk, f" {ANSWER}", END]]
    script = dict.fromkeys(token for chain in chains for token in chain)
    vocabulary = {token: id_ for id_, token in enumerate([*(f"<0x{byte:02X}>" for byte in range(256)), *script])}

    # Random codes are nearly orthogonal. A token's row in the head is the sum of its predecessors' codes.
    rng = random.Random(1)
    codes = [[rng.choice((-1.0, 1.0)) for _ in range(WIDTH)] for _ in vocabulary]
    head = [[0.0] * WIDTH for _ in vocabulary]
    for chain in chains:
        for before, after in itertools.pairwise(chain):
            row = head[vocabulary[after]]
            row[:] = (earlier + 2 * value for earlier, value in zip(row, codes[vocabulary[before]], strict=True))

    tensors = {"model.embed_tokens": codes, "lm_head": head}
    for name in ["self_attn.q", "self_attn.k", "self_attn.v", "self_attn.o", "mlp.gate", "mlp.up", "mlp.down"]:
        tensors[f"model.layers.0.{name}_proj"] = [[0.0] * WIDTH] * WIDTH
    for name in ["norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"]:
        tensors[f"model.{name}"] = [[1.0] * WIDTH]

    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    added = [CALLING, ANSWERING, END]
    spaces = {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}
    tokenizer = {
        "added_tokens": [{"id": vocabulary[token], "content": token, "special": True, **flags} for token in added],
        "model": {"type": "BPE", "vocab": vocabulary, "merges": [], "byte_fallback": True},
        "decoder": {"type": "Sequence", "decoders": [spaces, {"type": "ByteFallback"}, {"type": "Fuse"}]},
    }
    # The window keeps a long prompt cheap.
    config = {
        "model_type": "mistral",
        "vocab_size": len(vocabulary),
        "hidden_size": WIDTH,
        "intermediate_size": WIDTH,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
        "sliding_window": 64,
        "max_position_embeddings": 262_144,
        "eos_token_id": vocabulary[END],
    }
    folder.mkdir()
    (folder / "model.safetensors").write_bytes(safetensors(tensors))
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "chat_template.jinja").write_text(f"{{%- set note = {NOTE!r} %}}{TEMPLATE}")


def safetensors(tensors: dict[str, list[list[float]]]) -> bytes:
    """A matrix of one row is written as a vector."""
    header, data = {}, b""
    for name, rows in tensors.items():
        packed = b"".join(struct.pack(f"<{WIDTH}f", *row) for row in rows)
        shape = [len(rows), WIDTH] if len(rows) > 1 else [WIDTH]
        header[f"{name}.weight"] = {"dtype": "F32", "shape": shape, "data_offsets": [len(data), len(data + packed)]}
        data += packed
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data
