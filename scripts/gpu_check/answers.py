"""Whether the server's answers are right, and have the same bits however they are computed."""

import json
import math
import shutil
import tempfile
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean
from typing import Any

from .part import ROOT, Findings, Setup, Skipped, require, summarize
from .server import Models, Server, serve, with_format
from .streams import Streams, prompt

FIXTURES = ROOT / "tests/fixtures"
# These servers share the GPU and the cores with the other parts.
FLAGS = ["--no-mps", "--kv-memory", "2GiB"]
# A cached page would spare the kernels the work that is to be compared.
LIMITS = 'prefix_cache = 0\nhang_timeout = "20s"'
TOLERANCE = 0.05
# The CPU rounds the activations of a quantized product to eight bits.
QUANTIZED_TOLERANCE = 0.1
# Times the error that transformers itself has in BF16.
WIDE_TOLERANCE = 2


def errors(actual: list[float], expected: list[float]) -> dict[str, float]:
    each = [abs(one - other) for one, other in zip(actual, expected, strict=True)]
    require(all(map(math.isfinite, each)), "a log-probability is not a number")
    return {"mean": round(fmean(each), 5), "largest": round(max(each), 5)}


def score(server: Server, model: str, tokens: list[int]) -> list[float]:
    """The log-probability of each token but the first, as a prompt."""
    choice = server.complete({"model": model, "prompt": tokens, "max_tokens": 0, "echo": True, "logprobs": 0})
    return list(choice["logprobs"]["token_logprobs"][1:])


def fixtures(setup: Setup, findings: Findings) -> None:
    """Quantized weights are rightly unlike the checkpoint's. Their reference is the CPU, which has the same levels."""
    models: Models = {
        f"{name} {weights}": with_format(weights, source=str(FIXTURES / name))
        for name in ["tiny-llama", "tiny-llama-odd"]
        for weights in setup.formats
    }
    cases = {name: json.loads(Path(str(keys["source"]), "expected.json").read_text()) for name, keys in models.items()}

    def replies(device: str, chosen: Models) -> dict[str, list[float]]:
        with serve(setup, findings, chosen, ["--no-mps", "--kv-memory", "16MiB"], LIMITS, device) as server:
            steps = {name: [step["id"] for step in cases[name]["steps"]] for name in chosen}
            return {
                name: score(server, name, cases[name]["prompt_ids"] + ids)[-len(ids) :] for name, ids in steps.items()
            }

    on_cpu, wrong = replies("cpu", {name: keys for name, keys in models.items() if "quantize" in keys}), []
    for name, logprobs in replies("cuda:0", models).items():
        reference, tolerance = ("the CPU", QUANTIZED_TOLERANCE) if name in on_cpu else ("transformers", TOLERANCE)
        findings[name] = errors(logprobs, on_cpu.get(name) or [step["logprob"] for step in cases[name]["steps"]])
        summarize(findings, f"{name:20} largest error {findings[name]['largest']:.4f} against {reference}")
        if findings[name]["largest"] >= tolerance:
            wrong.append(name)
    require(not wrong, f"unlike their references: {', '.join(wrong)}")


def checkpoints(kind: str, setup: Setup, findings: Findings) -> None:
    """`kind` is a folder of fixtures that share tiny-llama's tokenizer."""
    with tempfile.TemporaryDirectory() as scratch:
        folders = [shutil.copytree(folder, Path(scratch, folder.name)) for folder in sorted(FIXTURES.glob(f"{kind}/*"))]
        for folder in folders:
            for file in ["tokenizer.json", "tokenizer_config.json"]:
                shutil.copy(FIXTURES / "tiny-llama" / file, folder)
        # A few at a time, since each executor and each standby has a context of its own.
        for first in range(0, len(folders), 7):
            chosen = folders[first : first + 7]
            models: Models = {folder.name: {"source": str(next(folder.glob("*.gguf"), folder))} for folder in chosen}
            with serve(setup, findings, models, ["--no-mps", "--kv-memory", "64MiB"], LIMITS) as server:
                for folder in chosen:
                    case = json.loads((folder / "expected.json").read_text())
                    logprobs = score(server, folder.name, case["prompt_ids"] + [step["id"] for step in case["steps"]])
                    expected = case["prompt_logprobs"] + [step["logprob"] for step in case["steps"]]
                    findings[folder.name] = errors(logprobs, expected)
    largest = {folder.name: findings[folder.name]["largest"] for folder in folders}
    summarize(findings, *(f"{name:20} largest error {error:.4f}" for name, error in largest.items()))
    wrong = [name for name, error in largest.items() if error >= TOLERANCE]
    require(not wrong, f"unlike transformers: {', '.join(wrong)}")


def wide_model(setup: Setup, findings: Findings) -> None:
    """Compares the log-probability of every token of the prompts and of their replies."""
    if not (find_spec("torch") and find_spec("transformers")):
        raise Skipped("it needs PyTorch and transformers")
    from .reference import Checkpoint

    lengths, reply_tokens = ([70], 4) if setup.is_soft else ([700, 2300], 48)
    body = {
        "max_tokens": reply_tokens,
        "seed": 1,
        "echo": True,
        "logprobs": 0,
        "ignore_eos": True,
        "return_token_ids": True,
    }
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = Checkpoint(Path(folder), is_tiny=setup.is_soft)
        findings["checkpoint"] = checkpoint.facts
        prompts, wrong = [checkpoint.random_tokens(length) for length in lengths], []
        models = {weights: with_format(weights, source=folder) for weights in setup.formats}
        with serve(setup, findings, models, FLAGS, LIMITS) as server:
            for weights in models:
                choices = [server.complete({**body, "model": weights, "prompt": tokens}) for tokens in prompts]
                sequences = [choice["prompt_token_ids"] + choice["token_ids"] for choice in choices]
                actual = [logprob for choice in choices for logprob in choice["logprobs"]["token_logprobs"][1:]]
                expected = checkpoint.logprobs(sequences, weights, "float32")
                if weights == "bf16":
                    usual = errors(checkpoint.logprobs(sequences, weights, "bfloat16"), expected)
                    record_errors(findings, "transformers in bf16", usual)
                ours = errors(actual, expected)
                record_errors(findings, f"standfast in {weights}", ours)
                if any(ours[kind] > WIDE_TOLERANCE * usual[kind] for kind in ours):
                    wrong.append(f"{weights} is unlike transformers")
            # With heads of 128 and deep products, which the small model of `same_bits` lacks.
            wrong += compare_bits(setup, findings, server, list(models)[: 1 if setup.is_soft else None])
    require(not wrong, "\n".join(wrong))


def record_errors(findings: Findings, name: str, found: dict[str, float]) -> None:
    findings[name] = found
    summarize(findings, f"{name:20} error against float32: mean {found['mean']:.4f}, largest {found['largest']:.4f}")


def same_bits(setup: Setup, findings: Findings) -> None:
    models = {weights: with_format(weights, source=setup.model("llama-3.2-1b")) for weights in setup.formats}
    with serve(setup, findings, models, [*FLAGS, "--max-model-len", "4096"], LIMITS) as server:
        wrong = compare_bits(setup, findings, server, list(models))
    require(not wrong, "\n".join(wrong))


def compare_bits(setup: Setup, findings: Findings, server: Server, models: list[str]) -> list[str]:
    """Alone, in a crowd, and as a prompt: a preempted request computes again at once what it had decoded singly."""
    count, stride, tokens, copies, lead = (3, 20, 4, 3, 30) if setup.is_soft else (12, 200, 32, 200, 620)
    samplings: list[dict[str, Any]] = [{"temperature": 0}, {"top_p": 0.9}, {"top_k": 40, "frequency_penalty": 0.1}]
    wrong = []
    for model in models:
        common = {"model": model, "max_tokens": tokens, "logprobs": 3}
        bodies = [
            {**common, "prompt": prompt(at, 1 + stride * at), "seed": at, **samplings[at % 3]} for at in range(count)
        ]
        alone = [Streams(server, [body]).finish()[0].events for body in bodies]
        # Copies of the shortest make the decoding steps tall.
        members = [*range(count), *[0] * copies]
        crowd = Streams(server, [bodies[at] for at in members]).finish()
        differing = {at for at, stream in zip(members, crowd, strict=True) if stream.events != alone[at]}

        body = {**common, "prompt": prompt(count, lead), "temperature": 0, "ignore_eos": True, "return_token_ids": True}
        decoded = server.complete({**body, "max_tokens": 4 * tokens})
        whole, logprobs = decoded["prompt_token_ids"] + decoded["token_ids"], decoded["logprobs"]["token_logprobs"]
        # A prompt that is scored may be cut into lower steps than one that is not.
        last = server.complete({**body, "prompt": whole[:-1], "max_tokens": 1})["logprobs"]["token_logprobs"]
        pairs = zip([*score(server, model, whole)[lead - 1 :], *last], [*logprobs, logprobs[-1]], strict=True)
        unequal = sum(one != other for one, other in pairs)

        findings[f"bits of {model}"] = {"differing in a crowd": sorted(differing), "unequal as a prompt": unequal}
        counts = f"{len(differing)} of {count} replies differ in a crowd, {unequal} of {len(logprobs) + 1} tokens as a prompt"
        summarize(findings, f"{model}: {counts}")
        if differing or unequal:
            wrong.append(f"the bits of {model} depend on the batch")
    return wrong
