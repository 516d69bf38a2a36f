"""Times several steps side by side."""

from __future__ import annotations

import random
import statistics
import time
from collections.abc import Callable, Mapping

import torch

Step = Callable[[], object]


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
    """The median time of each step, from bursts of about `burst` seconds.

    The steps take turns in shuffled order, since a GPU at its power limit changes its clock with
    what ran before. Time that the GPU spends waiting for the host counts.
    """
    calls = {
        name: max(1, round(burst / _seconds_per_call(step, 2, device)))
        for name, step in steps.items()
    }
    samples: dict[str, list[float]] = {name: [] for name in steps}
    shuffler = random.Random(0)
    for _ in range(rounds):
        for name in shuffler.sample(list(steps), len(steps)):
            samples[name].append(_seconds_per_call(steps[name], calls[name], device))
    return {name: statistics.median(values) for name, values in samples.items()}
