"""Our attention kernels beside PyTorch's flash and cuDNN ones, in BF16.

The forward pass counts 4 b h s^2 d operations, half of that if causal, and the backward pass 2.5
times as many. Each is timed as a CUDA graph, so that Python's time is not counted.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator

import torch

from transformer_engine.cli.common import table
from transformer_engine.cli.timing import Step, median_seconds
from transformer_engine.pytorch.backends.attention import UNBOUNDED, Inputs, Problem
from transformer_engine.pytorch.kernels.attention_routes import BACKENDS

BASELINE = "sdpa_flash"
NAMES = (BASELINE, "sdpa_cudnn", "sm120", "triton")
# batch, query heads, KV heads, length
SHAPES = ((4, 32, 8, 1024), (4, 16, 16, 4096))
WIDTHS = (64, 128, 96, 160)
_CALLS = 4  # in each graph


def problems(device: torch.device) -> Iterator[Problem]:
    for width, (b, h, h_kv, s), causal in itertools.product(WIDTHS, SHAPES, (False, True)):
        sizes = b, h, h_kv, s, s, width, width
        right = 0 if causal else UNBOUNDED
        yield Problem(device, torch.bfloat16, *sizes, width**-0.5, right=right, training=True)


def captured(function: Callable[..., object], *arguments: object) -> Step:
    function(*arguments)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        graph.capture_begin()
        for _ in range(_CALLS):
            function(*arguments)
        graph.capture_end()
    return graph.replay


def rates(problem: Problem) -> tuple[dict[str, float], dict[str, float]]:
    """Forward and backward TFLOP/s, by back end."""
    q, k, v, dout = (
        torch.randn(
            (problem.batch, problem.max_q, heads, problem.head_dim),
            device=problem.device,
            dtype=problem.dtype,
        )
        for heads in (problem.heads, problem.kv_heads, problem.kv_heads, problem.heads)
    )
    inputs = Inputs(q, k, v)
    backends = {row.backend.NAME: row.backend for row in BACKENDS}
    able = {name: backends[name] for name in NAMES if backends[name].why_not(problem) is None}
    saved = {name: backend.forward(problem, inputs) for name, backend in able.items()}
    forward = {name: captured(able[name].forward, problem, inputs) for name in able}
    backward = {
        name: captured(able[name].backward, problem, inputs, *saved[name], dout) for name in able
    }
    if "sm120" in able:
        repeatable = problem._replace(deterministic=True)
        backward["sm120, deterministic"] = captured(
            able["sm120"].backward, repeatable, inputs, *saved["sm120"], dout
        )

    def measure(steps: dict[str, Step], factor: float) -> dict[str, float]:
        work = _CALLS * factor * q.numel() * problem.max_kv / (2 if problem.right == 0 else 1)
        seconds = median_seconds(steps, problem.device, rounds=5, burst=0.005)
        return {name: work / time / 1e12 for name, time in seconds.items()}

    return measure(forward, 4), measure(backward, 10)


def _cell(name: str, found: dict[str, float]) -> str:
    if name not in found:
        return "-"
    if name == BASELINE or BASELINE not in found:
        return f"{found[name]:.0f}"
    return f"{found[name]:.0f} ({found[name] / found[BASELINE]:.2f}x)"


def attention(device: torch.device) -> str:
    results = {problem: rates(problem) for problem in problems(device)}
    tables = []
    for index, names in enumerate((NAMES, (*NAMES, "sm120, deterministic"))):
        rows = [
            (
                f"d {p.head_dim}, {p.batch} x {p.max_q}, {p.heads}/{p.kv_heads} heads, "
                + ("causal" if p.right == 0 else "full"),
                *(_cell(name, found[index]) for name in names),
            )
            for p, found in results.items()
        ]
        tables.append(table((f"{('forward', 'backward')[index]}, TFLOP/s", *names), rows))
    return "\n\n".join(tables)
