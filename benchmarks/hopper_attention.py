"""The SM90 attention kernels beside cuDNN's, counted and timed as in attention.py."""

from __future__ import annotations

import itertools
import statistics

import torch

from benchmarks.attention import dense_problem, describe, operations, rates
from transformer_engine.cli.common import table

CUDNN, OURS = NAMES = "sdpa_cudnn", "sm90"
HEADLINE = (16, 96, 96, 4096)
LENGTHS = (1024, 2048, 4096, 8192, 16384)
TOKENS, CHANNELS = 16384, 2048  # in each case of the sweep


def _speed(found: dict[str, float]) -> float:
    return found[OURS] / found[CUDNN]


def _headline(device: torch.device) -> str:
    rows = []
    for width in (128, 64):
        problem = dense_problem(device, HEADLINE, width, causal=True)
        cells = []
        for found, factor in zip(rates(problem, NAMES), (1, 2.5), strict=True):
            work = factor * operations(problem) / 1e9
            cells += [*(f"{work / found[name]:.2f}" for name in NAMES), f"{_speed(found):.2f}x"]
        rows.append((describe(problem), *cells))
    return table(("ms", "forward: cuDNN", OURS, "speed", "backward: cuDNN", OURS, "speed"), rows)


def _sweep(device: torch.device) -> str:
    rows, speeds = [], []
    for width, causal, length in itertools.product((64, 128), (False, True), LENGTHS):
        heads = CHANNELS // width
        problem = dense_problem(device, (TOKENS // length, heads, heads, length), width, causal)
        cells = []
        passes = rates(problem, NAMES)
        for found in passes:
            cells += [*(f"{found[name]:.0f}" for name in NAMES), f"{_speed(found):.2f}x"]
        rows.append((describe(problem), *cells))
        speeds.append([_speed(found) for found in passes])
    forward, backward = (f"{statistics.geometric_mean(x):.2f}x" for x in zip(*speeds, strict=True))
    rows.append(("geometric mean", "", "", forward, "", "", backward))
    header = "TFLOP/s", "forward: cuDNN", OURS, "speed", "backward: cuDNN", OURS, "speed"
    return table(header, rows)


def hopper_attention(device: torch.device) -> str:
    if torch.cuda.get_device_capability(device) != (9, 0):
        return "This benchmark needs an SM90 card."
    return f"{_headline(device)}\n\n{_sweep(device)}"
