"""The device crate's tests that need a GPU, plainly and under compute-sanitizer."""

import os
import re
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from .part import Ended, Findings, Setup, Skipped, find_program, require, run, summarize

# A test with any other reason to be ignored needs the software driver or several GPUs, or raises a fault.
REASON = "needs a GPU"
# These tests reach many kernels with few launches. Those that go a token at a time would take too long under the tools.
SANITIZED = re.compile(r"each_\w*kernel|deep_matmul|is_split|encoders|its_checksum")


def run_all(setup: Setup, findings: Findings) -> None:
    tests, names = find_tests(setup)
    judge(findings, run_each([tests], names))


def sanitize(tool: str, setup: Setup, findings: Findings) -> None:
    program = find_program("compute-sanitizer")
    if setup.is_soft or not program:
        raise Skipped("it needs compute-sanitizer and a real GPU")
    tests, names = find_tests(setup)
    command = [program, "--tool", tool, "--error-exitcode", "9", "--print-limit", "10"]
    # A failed call of the driver is for the test to judge, since some are only probes.
    command += ["--report-api-errors", "no"] if tool == "memcheck" else []
    results = run_each([*command, tests], [name for name in names if SANITIZED.search(name)])
    if any("Device not supported" in line for ended, _ in results.values() for line in ended.lines):
        raise Skipped("compute-sanitizer does not support this machine")
    judge(findings, results)
    for name, (ended, _) in results.items():
        summaries = [line for line in ended.lines if "SUMMARY:" in line]
        findings[name]["output"] = summaries
        require(summaries and all("SUMMARY: 0 " in line for line in summaries), f"{name} is not clean: {summaries}")


def find_tests(setup: Setup) -> tuple[Path, list[str]]:
    if not setup.tests:
        raise Skipped("it needs a bundle, or --tests")
    listed = run(setup.tests, "--list", "--ignored")
    listed.require_success("listing the tests")
    ignored = [line.removesuffix(": test") for line in listed.lines if line.endswith(": test")]
    require(ignored, "no test is ignored, so these are not the device crate's")
    # A test's reason shows only when it is passed over.
    passed_over = run(setup.tests, "--exact", *ignored).lines
    return setup.tests, [name for name in ignored if f"test {name} ... ignored, {REASON}" in passed_over]


def run_each(command: list[str | Path], names: list[str]) -> dict[str, tuple[Ended, float]]:
    """Each in a process of its own, so that one's sticky error does not fail the others."""
    require(names, "no test was found")

    def run_one(name: str) -> tuple[Ended, float]:
        started = time.monotonic()
        return run(*command, "--ignored", "--exact", name), time.monotonic() - started

    with ThreadPoolExecutor(max(1, (os.cpu_count() or 1) // 3)) as pool:
        return dict(zip(names, pool.map(run_one, names), strict=True))


def judge(findings: Findings, results: dict[str, tuple[Ended, float]]) -> None:
    problems = []
    for name, (ended, seconds) in results.items():
        outcome = {0: "passed", None: "ran out of time"}.get(ended.code, "failed")
        findings[name] = {"outcome": outcome, "seconds": round(seconds, 1)}
        if ended.code != 0:
            findings[name]["output"] = [line[:400] for line in ended.lines[:150]]
            problems.append(f"{name} {outcome}")
    summarize(findings, f"{len(results) - len(problems)} of {len(results)} tests passed")
    require(not problems, "\n".join(problems))
