"""The machine, its health, and copies between its GPUs."""

import json
import os
import platform
import subprocess

from .part import Findings, Setup, Skipped, Unhealthy, find_program, require, run, summarize

MPS_CONTROL = "nvidia-cuda-mps-control"


def describe(setup: Setup) -> Findings:
    """The head of every report."""
    driver = "software: it says nothing of speed or of hardware" if setup.is_soft else "real"
    programs = {name: find_program(name) for name in [MPS_CONTROL, "nvidia-cuda-mps-server", "compute-sanitizer"]}
    system = f"{platform.platform()}, {os.cpu_count()} cores"
    return {"driver": driver, "nvidia-smi": query_gpus(), "system": system, "programs": programs}


def query_gpus() -> list[str]:
    query = "--query-gpu=name,driver_version,compute_mode,persistence_mode,memory.used,memory.total"
    command = [find_program("nvidia-smi") or "nvidia-smi", query, "--format=csv"]
    try:
        return subprocess.check_output(command, text=True, timeout=10).splitlines()
    except (OSError, subprocess.SubprocessError) as error:
        return [str(error)]


def require_mps() -> None:
    if not find_program(MPS_CONTROL):
        raise Skipped(f"{MPS_CONTROL} is not installed")


def require_health(setup: Setup, findings: Findings) -> None:
    doctor = run(setup.binary, "doctor")
    findings["doctor"] = doctor.lines
    if doctor.code != 0 or not doctor_says_ok(findings, "cuda:0"):
        problems = [line for line in doctor.lines if not line.startswith("ok")]
        verdict = "ran out of time" if doctor.code is None else "has not found cuda:0 in order"
        raise Unhealthy("\n".join([f"`standfast doctor` {verdict}", *problems]))


def doctor_says_ok(findings: Findings, subject: str) -> bool:
    return any(line.startswith("ok") and subject in line for line in findings["doctor"])


def examine(setup: Setup, findings: Findings) -> None:
    require_health(setup, findings)
    summarize(findings, *(line[:160] for line in findings["doctor"] if "MPS" in line or not line.startswith("ok")))
    if find_program(MPS_CONTROL):
        require(doctor_says_ok(findings, "cuda:0 MPS"), "two MPS daemons cannot share the GPU")


def copies(setup: Setup, findings: Findings) -> None:
    """From the first GPU to the second, split over all paths and as one plain copy. The command checks the bytes."""
    ended = run(setup.binary, "copies", *(["--sizes", "1000001B,9000001B"] if setup.is_soft else []))
    if any("needs two GPUs" in line for line in ended.lines):
        raise Skipped("it needs two GPUs")
    ended.require_success("`standfast copies`")
    findings.update(json.loads("".join(ended.lines[ended.lines.index("{") :])))
    findings["survey_ms"] = setup.timing(findings["survey_ms"])
    for copy in findings["copies"]:
        copy.update({speed: setup.timing(copy[speed]) for speed in ["plain_gb_per_s", "split_gb_per_s"]})
    if not setup.is_soft and (program := find_program("nvidia-smi")):
        findings["topology"] = run(program, "topo", "-m").lines
