"""Casts of a BF16 matrix to both copies, as a share of a copy's bandwidth.

A cast must write its outputs and read its input once, or twice if a maximum comes first.
"""

from __future__ import annotations

import functools
import itertools

import torch
from torch import Tensor

from benchmarks import peers
from transformer_engine.cli.common import table
from transformer_engine.cli.timing import Step, median_seconds
from transformer_engine.common.activations import ACTIVATIONS
from transformer_engine.common.spec import FP8, FP8_BLOCK, MXFP8_E4M3, NVFP4, CastSpec
from transformer_engine.pytorch import quant
from transformer_engine.pytorch.quant import NO_FUSION, Fusion

SIZE = 16384
_VARIANTS = {
    "MXFP8": MXFP8_E4M3,
    "NVFP4": NVFP4,
    "NVFP4 16x16": NVFP4._replace(square=True),
    "NVFP4 Hadamard": NVFP4._replace(hadamard=True),
    "NVFP4 Hadamard, stochastic": NVFP4._replace(hadamard=True, stochastic=True),
}
SPECS = {
    f"{name} ({layout})": spec._replace(layout=layout)
    for name, spec in _VARIANTS.items()
    for layout in ("plain", "gemm")
} | {
    "MXFP8 (folded)": MXFP8_E4M3._replace(layout="folded"),
    "FP8 current": FP8,
    "FP8 1x128": FP8_BLOCK,
    "FP8 128x128": FP8_BLOCK._replace(square=True),
}


_FUSED = ("MXFP8 (gemm)", "MXFP8 (folded)", "FP8 current")


def needed_bytes(x: Tensor, spec: CastSpec, fusion: Fusion = NO_FUSION) -> int:
    reads = 2 if spec.layout == "folded" or spec.format in ("nvfp4", "fp8") else 1
    inputs = x.nbytes + (0 if fusion.gradient is None else fusion.gradient.nbytes)
    return reads * inputs + sum(t.nbytes for t in quant.quantize(x, spec, fusion=fusion).tensors())


def _fusions(x: Tensor) -> dict[str, Fusion]:
    swiglu, gamma = ACTIVATIONS["swiglu"], x[0].clone()
    return {
        "bias gradient": Fusion(sums=torch.empty_like(gamma)),
        "RMSNorm": Fusion(quant.norm_of(x, gamma, None, 1e-5, False, False)),
        "SwiGLU": Fusion(activation=swiglu),
        "SwiGLU's gradient": Fusion(activation=swiglu, gradient=x[:, : SIZE // 2].contiguous()),
    }


def casts(device: torch.device) -> str:
    x = torch.randn(SIZE, SIZE, dtype=torch.bfloat16, device=device)
    steps: dict[str, Step] = {"copy": functools.partial(torch.empty_like(x).copy_, x)}
    moved = {"copy": 2 * x.nbytes}
    for name, spec in SPECS.items():
        steps[name] = functools.partial(quant.quantize, x, spec)
        moved[name] = needed_bytes(x, spec)
    for base, (work, fusion) in itertools.product(_FUSED, _fusions(x).items()):
        name = f"{base} with {work}"
        steps[name] = functools.partial(quant.quantize, x, SPECS[base], fusion=fusion)
        moved[name] = needed_bytes(x, SPECS[base], fusion)
    for format, cast in peers.casts().items():
        name = f"torchao {format.upper()}, compiled"
        steps[name] = functools.partial(cast, x)
        moved[name] = moved[f"{format.upper()} (plain)"]

    seconds = median_seconds(steps, device, burst=0.005)
    rate = {name: moved[name] / time for name, time in seconds.items()}
    rows = [
        (name, f"{time * 1e3:.3f}", f"{rate[name] / 1e12:.2f}", f"{rate[name] / rate['copy']:.0%}")
        for name, time in seconds.items()
    ]
    return table((f"{SIZE} x {SIZE}", "ms", "TB/s", "of a copy"), rows)
