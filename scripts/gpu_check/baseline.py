"""Greedy decoding of the same shapes in plain PyTorch, replayed from a CUDA graph, with no server around it."""

import json
import sys
import time
from collections.abc import Callable

import torch
from torch.nn import functional

# Width, inner width, layers, head width.
SHAPES = {"synthetic:llama-3.2-1b": (2048, 8192, 16, 64), "synthetic:llama-3.1-8b": (4096, 14336, 32, 128)}
HEADS, KV_HEADS, VOCABULARY = 32, 8, 128_256
# The middle of the streams that standfast is timed on.
CONTEXT = 160
STEPS = 100


def random(*shape: int) -> torch.Tensor:
    return torch.randn(*shape, dtype=torch.bfloat16) * shape[-1] ** -0.5


def decoder(shape: tuple[int, int, int, int], streams: int) -> Callable[[], None]:
    width, inner, layer_count, head = shape
    sizes = [((HEADS + 2 * KV_HEADS) * head, width), (width, HEADS * head), (2 * inner, width), (width, inner)]
    sizes_of_cache = [(streams, KV_HEADS, CONTEXT, head)] * 2
    layers = [[random(*size) for size in [*sizes, *sizes_of_cache]] for _ in range(layer_count)]
    table, scale, cosines, sines = random(VOCABULARY, width), random(width), random(head), random(head)
    tokens = torch.zeros(streams, dtype=torch.long)

    def step() -> None:
        stream = table[tokens]
        for qkv, out, gate_up, down, keys, values in layers:
            heads = functional.linear(functional.rms_norm(stream, (width,), scale), qkv).view(streams, -1, head)
            turned = heads[:, : HEADS + KV_HEADS]
            turned = turned * cosines + turned.roll(head // 2, -1) * sines
            keys[:, :, -1], values[:, :, -1] = turned[:, HEADS:], heads[:, HEADS + KV_HEADS :]
            queries = turned[:, :HEADS].reshape(streams, KV_HEADS, -1, head)
            mixed = functional.scaled_dot_product_attention(queries, keys, values)
            stream = stream + functional.linear(mixed.reshape(streams, -1), out)
            gate, up = functional.linear(functional.rms_norm(stream, (width,), scale), gate_up).chunk(2, -1)
            stream = stream + functional.linear(functional.silu(gate) * up, down)
        tokens.copy_(functional.linear(functional.rms_norm(stream, (width,), scale), table).argmax(-1))

    return step


def tokens_per_second(source: str, streams: int) -> int:
    step, graph = decoder(SHAPES[source], streams), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    # Libraries set themselves up on first use, which a capture does not allow.
    with torch.cuda.stream(torch.cuda.Stream()):
        step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        step()
    graph.replay()
    torch.cuda.synchronize()
    start = time.monotonic()
    for _ in range(STEPS):
        graph.replay()
        torch.cuda.synchronize()
    return round(streams * STEPS / (time.monotonic() - start))


if __name__ == "__main__":
    torch.set_default_device("cuda")
    rates = {"1 stream": tokens_per_second(sys.argv[1], 1), "64 streams": tokens_per_second(sys.argv[1], 64)}
    print(json.dumps({"torch": torch.__version__, **rates}))
