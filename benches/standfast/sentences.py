"""Reads batches of texts, a list on each line, and prints the seconds that sentence-transformers takes at its best."""

import json
import sys
import time

import torch
from sentence_transformers import SentenceTransformer


def seconds(model: SentenceTransformer, batches: list[list[str]]) -> float:
    start = time.perf_counter()
    for batch in batches:
        model.encode(batch)
    return time.perf_counter() - start


torch.set_num_threads(int(sys.argv[2]))
models = [SentenceTransformer(sys.argv[1], device="cpu").to(dtype) for dtype in (torch.float32, torch.bfloat16)]
for line in sys.stdin:
    print(min(seconds(model, json.loads(line)) for model in models), flush=True)
