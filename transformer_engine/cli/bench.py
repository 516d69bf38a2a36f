"""Times forward and backward of one linear layer, and a model's step, beside PyTorch's."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable

import torch
from torch import Tensor

import transformer_engine.pytorch as te
from transformer_engine.cli.common import name_of, recipes, table
from transformer_engine.cli.stack import Sizes, training_table
from transformer_engine.cli.timing import Step, median_seconds
from transformer_engine.common import fp8_as_mxfp8
from transformer_engine.common.plan import PRECISIONS, plan_for
from transformer_engine.common.recipe import Recipe
from transformer_engine.pytorch.quant import route_for
from transformer_engine.pytorch.quant.comparison import compare_fp8_instructions
from transformer_engine.pytorch.quant.native.fields import index_of
from transformer_engine.pytorch.quantization import default_device


class LinearCase:
    """Random data for layers of one shape: BF16 on a GPU, and FP32, which is faster, on a CPU."""

    def __init__(
        self, shape: tuple[int, int, int], device: torch.device, bias: bool = True
    ) -> None:
        rows, self.k, self.n = shape
        self.device, self.bias = device, bias
        self.dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
        self.x = torch.randn(rows, self.k, dtype=self.dtype, device=device, requires_grad=True)
        self.dy = torch.randn(rows, self.n, dtype=self.dtype, device=device)

    def step(self, layer: torch.nn.Module, forward: Callable[[Tensor], Tensor]) -> Step:
        leaves = [self.x, *layer.parameters()]

        def run() -> None:
            for leaf in leaves:
                leaf.grad = None
            forward(self.x).backward(self.dy)

        return run

    def plain_layer(self) -> torch.nn.Linear:
        return torch.nn.Linear(self.k, self.n, self.bias, self.device, self.dtype)

    def plain_step(self) -> Step:
        layer = self.plain_layer()
        return self.step(layer, layer)

    def quantized_step(self, recipe: Recipe, precision: str = "default") -> Step:
        layer = te.Linear(
            self.k, self.n, bias=self.bias, params_dtype=self.dtype, device=self.device
        )

        def forward(x: Tensor) -> Tensor:
            if te.get_matmul_precision() != precision:
                te.set_matmul_precision(precision)
            with te.autocast(recipe=recipe):
                y: Tensor = layer(x)
            return y

        return self.step(layer, forward)


def _steps(case: LinearCase) -> dict[str, Step]:
    steps = {f"nn.Linear, {str(case.dtype).removeprefix('torch.')}": case.plain_step()}
    for name, recipe in recipes().items():
        format = plan_for(recipe).x.format
        paths = {p: route_for(case.device, format, p).path for p in PRECISIONS}
        for precision, path in paths.items():
            accumulates = path == "folded" or (path == "native" and format == "fp8")
            differs = path != paths["default"] or (precision == "fast" and accumulates)
            if precision == "default" or differs:
                steps[f"{name}, {precision} ({path})"] = case.quantized_step(recipe, precision)
    return steps


def fp8_instructions_table(found: fp8_as_mxfp8.Comparison) -> str:
    """SM12x's two ways to run per-tensor FP8, and the one that layers take by default."""
    rows = [
        (name, f"{seconds * 1e3:.3f}", "yes" if same else "no", "yes" if taken else "no")
        for name, seconds, same, taken in (
            ("plain FP8", found.plain_seconds, True, not found.favours_mxfp8),
            ("MXFP8 with unit scales", found.mxfp8_seconds, found.same_bits, found.favours_mxfp8),
        )
    ]
    title = "3 per-tensor GEMMs, {} x {} -> {}".format(*fp8_as_mxfp8.TRIAL_SHAPE)
    return table((title, "ms", "plain FP8's bits", "taken"), rows)


def _layer(options: argparse.Namespace, device: torch.device) -> str:
    usual = (16384, 4096, 14336) if device.type == "cuda" else (2048, 1024, 1024)
    m, k, n = options.shape or usual
    print(f"Forward and backward, {m} x {k} -> {n}, on {name_of(device)}", flush=True)
    seconds = median_seconds(_steps(LinearCase((m, k, n), device)), device)
    baseline = next(iter(seconds.values()))
    rows = [
        (name, f"{time * 1e3:.3f}", f"{6 * m * k * n / time / 1e12:.2f}", f"{baseline / time:.2f}x")
        for name, time in seconds.items()
    ]
    text = table(("layer", "ms", "TFLOP/s", "speed"), rows)
    if device.type == "cuda" and fp8_as_mxfp8.has_choice(index_of(device)):
        text += "\n\n" + fp8_instructions_table(compare_fp8_instructions(device))
    return text


def _model(options: argparse.Namespace, device: torch.device) -> str:
    sizes = Sizes() if device.type == "cuda" else Sizes(2, 2, 256, 256, 896, 4, 1)
    if options.stack is not None:
        layers, sequences, tokens = options.stack
        sizes = sizes._replace(layers=layers, sequences=sequences, tokens=tokens)
    print(
        f"A training step at width {sizes.hidden}, on {name_of(device)}. Compiling PyTorch's "
        "takes a minute.",
        flush=True,
    )
    return training_table(sizes, device)


def run(options: argparse.Namespace) -> int:
    device = options.device or default_device()
    tables = {"shape": _layer, "stack": _model}
    asked = [flag for flag in tables if getattr(options, flag) is not None]
    for flag in asked or (tables if device.type == "cuda" else ["shape"]):
        try:
            print(tables[flag](options, device), end="\n\n")
        except (RuntimeError, ValueError) as error:
            print(f"error: cannot run this --{flag} on {device}: {error}", file=sys.stderr)
            return 1
    return 0
