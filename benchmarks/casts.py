"""Casts of a BF16 matrix to both copies, as a share of a copy's bandwidth.

A cast must write its outputs and read its input once, or twice if a maximum comes first.
"""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from benchmarks import peers
from transformer_engine.cli.common import table
from transformer_engine.cli.timing import Step, median_seconds
from transformer_engine.common.spec import MXFP8_E4M3, NVFP4, CastSpec
from transformer_engine.pytorch import kernels
from transformer_engine.pytorch.kernels.operators import tensors_of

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
} | {"MXFP8 (folded)": MXFP8_E4M3._replace(layout="folded")}


def needed_bytes(x: Tensor, spec: CastSpec) -> int:
    reads = 1 if spec.format == "mxfp8" and spec.layout != "folded" else 2
    copies = filter(None, kernels.quantize(x, spec))
    return reads * x.nbytes + sum(t.nbytes for copy in copies for t in tensors_of(copy))


def casts(device: torch.device) -> str:
    x = torch.randn(SIZE, SIZE, dtype=torch.bfloat16, device=device)
    steps: dict[str, Step] = {"copy": functools.partial(torch.empty_like(x).copy_, x)}
    moved = {"copy": 2 * x.nbytes}
    for name, spec in SPECS.items():
        steps[name] = functools.partial(kernels.quantize, x, spec)
        moved[name] = needed_bytes(x, spec)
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
