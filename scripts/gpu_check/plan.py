"""The parts of each call, and their limits in seconds."""

import math
from dataclasses import replace
from functools import partial

from . import answers, device_tests, faults, kernels, machine, recovery, speed
from .runner import Part, Stage

CALL_S = 9 * 60

CALLS: dict[str, list[Stage]] = {
    # Nothing here is timed, so all of it runs at once.
    "correctness": [
        [
            Part("machine", machine.examine, 120),
            Part("reference answers", answers.fixtures, 150),
            Part("model families", partial(answers.checkpoints, "families"), 150),
            Part("quantized checkpoints", partial(answers.checkpoints, "quantized"), 150),
            Part("a model of 8B width", answers.wide_model, 200),
            Part("same bits in any batch", answers.same_bits, 150),
            Part("device tests", device_tests.run_all, 150),
            Part("compute-sanitizer memcheck", partial(device_tests.sanitize, "memcheck"), 100),
            Part("compute-sanitizer racecheck", partial(device_tests.sanitize, "racecheck"), 100),
        ]
    ],
    "speed": [
        [Part("kernels beside PyTorch", kernels.compare, 140)],
        [Part("server in bf16", partial(speed.measure, "bf16"), 130)],
        [Part("server in q8_0", partial(speed.measure, "q8_0"), 80)],
        [Part("server in q4_0", partial(speed.measure, "q4_0"), 80)],
        [Part("copies between GPUs", machine.copies, 50)],
    ],
    "recovery": [
        [Part("kills without MPS", recovery.without_mps, 110)],
        [Part("kills with MPS", recovery.with_mps, 130)],
        [Part("health after the kills", machine.require_health, 30)],
    ],
}

# These follow "recovery". The catalogue takes the time that is left.
FAULTS: list[Stage] = [
    *([Part(name, partial(faults.survive, strike), 45)] for name, strike in faults.STRIKES.items()),
    [Part("catalogue of faults", faults.catalogue, math.inf)],
]


def choose(call: str, only: list[str], with_faults: bool, seconds: float) -> list[Stage]:
    """A call that is given more than the usual time has longer limits too."""
    stretch = max(1, seconds / CALL_S)
    stages = CALLS[call] + (FAULTS if with_faults and call == "recovery" else [])
    chosen = [[part for part in stage if any(text in part.name for text in only or [""])] for stage in stages]
    return [[replace(part, limit_s=part.limit_s * stretch) for part in stage] for stage in chosen if stage]
