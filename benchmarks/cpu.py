"""A layer on the CPU against FP32 nn.Linear, and its growth to ten times the rows."""

from __future__ import annotations

import torch
from torch.profiler import ProfilerActivity, profile

from transformer_engine.cli.bench import LinearCase
from transformer_engine.cli.common import recipes, table
from transformer_engine.cli.timing import Step, median_seconds

BASELINE = "FP32 nn.Linear"


def _peak_bytes(step: Step) -> int:
    """The most that a step has allocated at once. The core allocates nothing itself."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        step()
    assert trace.profiler is not None and trace.profiler.kineto_results is not None
    changes = [e for e in trace.profiler.kineto_results.events() if e.name() == "[memory]"]
    held = peak = 0
    for change in sorted(changes, key=lambda event: event.start_ns()):
        held += change.nbytes()
        peak = max(peak, held)
    return peak


def scaling(device: torch.device) -> str:
    rows = []
    for count in (2048, 20480):
        case = LinearCase((count, 1024, 1024), device)
        steps = {BASELINE: case.plain_step()}
        steps |= {name: case.quantized_step(recipe) for name, recipe in recipes().items()}
        seconds = median_seconds(steps, device, rounds=7)
        for name, time in seconds.items():
            ratio, peak = time / seconds[BASELINE], _peak_bytes(steps[name]) / 2**20
            rows.append((count, name, f"{time * 1e3:.0f}", f"{ratio:.2f}x", f"{peak:.0f}"))
    return table(("rows", "1024 -> 1024", "ms", "time", "peak MiB"), rows)
