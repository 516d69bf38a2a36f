"""One linear layer with bias, forward and backward, in eager mode."""

from __future__ import annotations

import statistics
import time
from collections.abc import Sequence

import torch
from torch import Tensor

import transformer_engine.pytorch as te
from benchmarks import peers
from transformer_engine.cli.bench import LinearCase
from transformer_engine.cli.common import recipes, table
from transformer_engine.cli.timing import Step, median_seconds
from transformer_engine.common.recipe import Recipe

HEADLINE = (16384, 4096, 14336)
BASELINE = "BF16 nn.Linear"
_BURST = 32  # steps that `latency` times together


def _steps(case: LinearCase, precisions: Sequence[str], *names: str) -> dict[str, Step]:
    return {BASELINE: case.plain_step()} | {
        f"{name} {precision}": case.quantized_step(recipe, precision)
        for name, recipe in recipes().items()
        for precision in precisions
        if name in names or not names
    }


def headline(device: torch.device) -> str:
    case = LinearCase(HEADLINE, device)
    steps = _steps(case, ("default", "fast")) | _steps(case, ("exact",), "MXFP8")
    steps |= peers.linear_steps(case)
    seconds = median_seconds(steps, device, rounds=15, burst=0.04)
    rows = [
        (name, f"{t * 1e3:.2f}", f"{seconds[BASELINE] / t:.2f}x") for name, t in seconds.items()
    ]
    return table(("{} x {} -> {}".format(*HEADLINE), "ms", "speed"), rows)


def sweep(device: torch.device) -> str:
    """Speed against BF16. A path breaks even where its column passes 1."""
    shapes = [(16384, size, size) for size in (1024, 2048, 3072, 4096, 8192)]
    shapes += [(rows, 4096, 14336) for rows in (512, 1024, 2048, 4096)]
    rows = []
    for shape in shapes:
        steps = _steps(LinearCase(shape, device), ("default",))
        seconds = median_seconds(steps, device, rounds=5, burst=0.01)
        baseline = seconds.pop(BASELINE)
        speeds = [f"{baseline / t:.2f}x" for t in seconds.values()]
        rows.append(("{} x {} -> {}".format(*shape), f"{baseline * 1e3:.2f}", *speeds))
    return table(("shape", "BF16 ms", *recipes()), rows)


def outliers(device: torch.device) -> str:
    """MXFP8 on inputs with massive values, which Hopper's folded GEMM adds in a second kernel."""
    m, k, _ = HEADLINE
    anywhere = torch.rand(m, k, device=device)
    places: dict[str, torch.Tensor | tuple[int | slice, int | slice]] = {
        "none": (slice(0), slice(0)),
        "4 channels of the first token of 4 sequences": (slice(0, m, 4096), slice(0, k, 1024)),
        "one value in a million": anywhere < 1e-6,
        "one whole token": (0, slice(None)),
        "one whole channel": (slice(None), 0),
        "half of all tokens": (slice(m // 2), slice(None)),
    }
    steps = {BASELINE: LinearCase(HEADLINE, device).plain_step()}
    for name, place in places.items():
        case = LinearCase(HEADLINE, device)
        case.x.data[place] *= 2**16
        steps[name] = case.quantized_step(recipes()["MXFP8"])
    seconds = median_seconds(steps, device, rounds=9, burst=0.04)
    baseline = seconds.pop(BASELINE)
    rows = [(name, f"{t * 1e3:.2f}", f"{baseline / t:.2f}x") for name, t in seconds.items()]
    return table(("massive values in x", "ms", "speed"), rows)


def _step_with_new_rows(case: LinearCase, recipe: Recipe, counts: Sequence[int]) -> Step:
    """Each call takes the next of the row counts."""
    layer = te.Linear(case.k, case.n, params_dtype=case.dtype, device=case.device)
    batches = ((case.x[:rows].detach().requires_grad_(), case.dy[:rows]) for rows in counts)
    remaining = iter(list(batches))
    parameters = list(layer.parameters())

    def run() -> None:
        x, dy = next(remaining)
        for parameter in parameters:
            parameter.grad = None
        with te.autocast(recipe=recipe):
            y = layer(x)
        y.backward(dy)
        x.grad = None

    return run


def _burst_seconds(step: Step, device: torch.device) -> float:
    torch.cuda.synchronize(device)
    begin = time.perf_counter()
    for _ in range(_BURST):
        step()
    torch.cuda.synchronize(device)
    return (time.perf_counter() - begin) / _BURST


def latency(device: torch.device) -> str:
    """A layer so small that the host's work is all that counts. Each step enters the autocast.

    In the last column no row count comes twice. They are drawn from 129 to 1152.
    """
    case, large = LinearCase((128, 256, 256), device), LinearCase((1152, 256, 256), device)
    counts = (129 + torch.randperm(1024)).tolist()
    rows = []
    for position, (name, recipe) in enumerate(recipes().items()):
        # Current and delayed scaling share their GEMMs, so neighbouring recipes share no count.
        own = counts[position % 2 :: 2]
        steps = (
            case.plain_step(),
            case.quantized_step(recipe),
            _step_with_new_rows(large, recipe, own),
        )
        rounds = [[_burst_seconds(step, device) for step in steps] for _ in own[::_BURST]]
        plain, ours, new = map(statistics.median, zip(*rounds, strict=True))
        cells = (
            f"{ours * 1e6:.0f} ({ours / plain:.2f}x)",
            f"{new * 1e6:.0f} ({new / ours:.2f}x that)",
        )
        rows.append((name, f"{plain * 1e6:.0f}", *cells))
    return table(("128 x 256 -> 256, µs", BASELINE, "te.Linear", "with new row counts"), rows)


def saved_bytes(step: Step) -> int:
    """What a step keeps for backward, besides parameters."""
    sizes: dict[int, int] = {}

    def pack(tensor: Tensor) -> Tensor:
        if not isinstance(tensor._base if tensor._is_view() else tensor, torch.nn.Parameter):
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        step()
    return sum(sizes.values())


def memory(device: torch.device) -> str:
    """Bytes kept for backward. Without an input gradient, only the activation is kept."""
    case = LinearCase(HEADLINE, device)
    steps = _steps(case, ("default",))
    everything = {name: saved_bytes(step) for name, step in steps.items()}
    case.x.requires_grad_(False)
    activation = {name: saved_bytes(step) for name, step in steps.items()}
    rows = [
        (
            name,
            f"{size / 2**20:.1f}",
            f"{size / activation[BASELINE]:.3f}x",
            f"{(everything[name] - size) / 2**20:.1f}",
        )
        for name, size in activation.items()
    ]
    return table(("kept for backward", "activation, MiB", "share", "weight copy, MiB"), rows)
