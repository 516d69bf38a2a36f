"""Our attention kernels beside PyTorch's flash and cuDNN ones, in BF16.

The forward pass counts 4 b h s^2 d operations, half of that if causal, and the backward pass 2.5
times as many. Each is timed as a CUDA graph, so that Python's time is not counted.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import cast

import torch

from transformer_engine.cli.common import table
from transformer_engine.cli.timing import Step, median_seconds
from transformer_engine.pytorch.attention.backends.routes import BACKENDS
from transformer_engine.pytorch.attention.interface import (
    UNBOUNDED,
    AttentionBackend,
    Inputs,
    Outputs,
    Problem,
)

BASELINE = "sdpa_flash"
NAMES = (BASELINE, "sdpa_cudnn", "sm90", "sm120", "triton")
REPEATABLE = ("sm90", "sm120")  # these have a deterministic mode too
# batch, query heads, KV heads, length
SHAPES = ((4, 32, 8, 1024), (4, 16, 16, 4096))
WIDTHS = (64, 128, 96, 160)
CALLS = 4  # in each graph


def dense_problem(
    device: torch.device, shape: tuple[int, int, int, int], width: int, causal: bool
) -> Problem:
    batch, heads, kv_heads, length = shape
    sizes = batch, heads, kv_heads, length, length, width, width
    right = 0 if causal else UNBOUNDED
    return Problem(device, torch.bfloat16, *sizes, width**-0.5, right=right, training=True)


def describe(problem: Problem) -> str:
    return (
        f"d {problem.head_dim}, {problem.batch} x {problem.max_q}, "
        f"{problem.heads}/{problem.kv_heads} heads, {'causal' if problem.right == 0 else 'full'}"
    )


def operations(problem: Problem) -> float:
    """Of the forward pass."""
    scores = problem.batch * problem.heads * problem.max_q * problem.max_kv
    return 4 * scores * problem.head_dim / (2 if problem.right == 0 else 1)


def random_rows(problem: Problem, heads: int) -> torch.Tensor:
    """With the heads first in memory, as SDPA has them."""
    shape = problem.batch, heads, problem.max_q, problem.head_dim
    return torch.randn(shape, device=problem.device, dtype=problem.dtype).transpose(1, 2)


def captured(function: Callable[..., object], *arguments: object) -> Step:
    function(*arguments)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        graph.capture_begin()
        for _ in range(CALLS):
            function(*arguments)
        graph.capture_end()

    def replay(_read_by_the_graph: object = (function, arguments)) -> None:
        graph.replay()

    return replay


def teraflops(steps: dict[str, Step], problem: Problem, factor: float = 1) -> dict[str, float]:
    """Of captured steps that each do `factor` times the forward pass's operations."""
    seconds = median_seconds(steps, problem.device, rounds=5, burst=0.005)
    work = CALLS * factor * operations(problem)
    return {name: work / time / 1e12 for name, time in seconds.items()}


def rates(
    problem: Problem, names: Sequence[str], repeatable: Sequence[str] = ()
) -> tuple[dict[str, float], dict[str, float]]:
    """Forward TFLOP/s by back end, and backward if the problem is one of training."""
    torch.cuda.empty_cache()  # a capture cannot reclaim the memory of earlier graphs
    q, dout = (random_rows(problem, problem.heads) for _ in range(2))
    inputs = Inputs(q, *(random_rows(problem, problem.kv_heads) for _ in range(2)))
    backends = {row.backend.NAME: cast("AttentionBackend", row.backend) for row in BACKENDS}
    able = {name: backends[name] for name in names if backends[name].why_not(problem) is None}
    forward = {name: captured(able[name].forward, problem, inputs) for name in able}
    backward = {}
    for name, backend in able.items() if problem.training else ():
        saved = inputs, Outputs(*backend.forward(problem, inputs), dout)
        backward[name] = captured(backend.backward, problem, *saved)
        if name in repeatable:
            ordered = problem._replace(deterministic=True)
            backward[f"{name}, deterministic"] = captured(backend.backward, ordered, *saved)
    return teraflops(forward, problem), teraflops(backward, problem, 2.5)


def _cell(name: str, found: dict[str, float]) -> str:
    if name not in found:
        return "-"
    if name == BASELINE or BASELINE not in found:
        return f"{found[name]:.0f}"
    return f"{found[name]:.0f} ({found[name] / found[BASELINE]:.2f}x)"


def attention(device: torch.device) -> str:
    cases = itertools.product(WIDTHS, SHAPES, (False, True))
    problems = [dense_problem(device, shape, width, causal) for width, shape, causal in cases]
    results = {problem: rates(problem, NAMES, REPEATABLE) for problem in problems}
    tables = []
    for index, names in enumerate((NAMES, (*NAMES, *(f"{n}, deterministic" for n in REPEATABLE)))):
        rows = [
            (describe(problem), *(_cell(name, found[index]) for name in names))
            for problem, found in results.items()
        ]
        tables.append(table((f"{('forward', 'backward')[index]}, TFLOP/s", *names), rows))
    return "\n\n".join(tables)
