"""Decides whether per-tensor FP8 GEMMs run as MXFP8 with block scales of 1.

On GeForce Blackwell GPUs the plain FP8 instruction has half the rate of the block-scaled one.
Which of the two cuBLASLt's per-tensor kernels use is not published, so both are timed on the GPU.
"""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from transformer_engine.common.arguments import env_choice
from transformer_engine.common.library import facts_of, log

T = TypeVar("T")

# M, K and N of the GEMM that is timed. Smaller ones do not repay the launches that fill the scales.
TRIAL_SHAPE = (2048, 4096, 4096)
# A smaller gain could be noise, and runs would then differ in their choice.
_LEAST_GAIN = 1.1
_ROUNDS = 7

# For each GPU that has its choice, the M x K x N from which a GEMM runs as MXFP8.
_least_work: dict[int, float] = {}


class Comparison(NamedTuple):
    """Both ways of running the same GEMMs."""

    plain_seconds: float
    mxfp8_seconds: float
    same_bits: bool

    @property
    def favours_mxfp8(self) -> bool:
        return self.same_bits and self.plain_seconds >= _LEAST_GAIN * self.mxfp8_seconds


def has_choice(device: int) -> bool:
    facts = facts_of(device)
    return facts.compute_capability // 10 == 12 and not facts.native_disabled


def is_chosen(device: int, m: int, k: int, n: int) -> bool:
    return m * k * n >= _least_work.get(device, math.inf)


def least_work(device: int) -> int:
    """The M x K x N from which a GEMM runs as MXFP8, or 0 if none does."""
    least = _least_work.get(device, math.inf)
    return 0 if least == math.inf else max(int(least), 1)


def compare(device: int, step: Callable[[], T], same: Callable[[T, T], bool]) -> Comparison:
    """Times a step of per-tensor FP8 GEMMs both ways. A step returns once its results are there."""
    seconds: dict[float, list[float]] = {math.inf: [], 0: []}  # by the least work, as above
    results = {}
    before = _least_work.get(device)
    try:
        for _ in range(_ROUNDS):
            for way, times in seconds.items():
                _least_work[device] = way
                begin = time.perf_counter()
                results[way] = step()
                times.append(time.perf_counter() - begin)
    finally:
        del _least_work[device]
        if before is not None:
            _least_work[device] = before
    plain, mxfp8 = map(statistics.median, seconds.values())
    return Comparison(plain, mxfp8, same(*results.values()))


def decide(device: int, measure: Callable[[], Comparison]) -> None:
    """Makes the GPU's choice, once. NVTE_FP8_AS_MXFP8 set to 0 or 1 makes it without timing."""
    if device in _least_work or not has_choice(device):
        return
    wanted = env_choice("NVTE_FP8_AS_MXFP8", ("auto", "0", "1"), "auto")
    chosen = measure().favours_mxfp8 if wanted == "auto" else wanted == "1"
    log(f"GPU {device}: large per-tensor FP8 GEMMs run as {'MXFP8' if chosen else 'plain FP8'}")
    _least_work[device] = math.prod(TRIAL_SHAPE) if chosen else math.inf


def forget() -> None:
    _least_work.clear()
