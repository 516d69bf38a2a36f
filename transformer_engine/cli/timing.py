"""Times several steps side by side."""

from __future__ import annotations

import time
from collections.abc import Mapping
from functools import partial

import torch

from transformer_engine.cli.measuring import Step as Step
from transformer_engine.cli.measuring import interleaved_medians


def _seconds_per_call(step: Step, calls: int, device: torch.device) -> float:
    step()  # the device is busy when the clock starts, as it is in training
    if device.type != "cuda":
        begin = time.perf_counter()
        for _ in range(calls):
            step()
        return (time.perf_counter() - begin) / calls
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    with torch.cuda.device(device):
        start.record()
        for _ in range(calls):
            step()
        end.record()
        end.synchronize()
    return float(start.elapsed_time(end)) / 1e3 / calls


def median_seconds(
    steps: Mapping[str, Step], device: torch.device, rounds: int = 9, burst: float = 0.02
) -> dict[str, float]:
    """`interleaved_medians` on the device. Time that a GPU spends waiting for the host counts."""
    return interleaved_medians(steps, partial(_seconds_per_call, device=device), rounds, burst)
