"""Plain PyTorch: the specification, the tests' oracle, and the path of last resort."""

from __future__ import annotations

import torch

from transformer_engine.pytorch.quant.reference.casts import (
    dequantize,
    quantize,
    quantize_into,
    quantize_part,
)
from transformer_engine.pytorch.quant.reference.gemms import gemm
from transformer_engine.pytorch.quant.reference.norms import norm_backward, norm_statistics
from transformer_engine.pytorch.quant.reference.scales import update_scales

__all__ = [
    "NAME",
    "dequantize",
    "gemm",
    "norm_backward",
    "norm_statistics",
    "path",
    "quantize",
    "quantize_into",
    "quantize_part",
    "update_scales",
    "why_not",
]

NAME = "reference"


def why_not(device: torch.device) -> str | None:
    return None


def path(device: torch.device, format: str, precision: str) -> tuple[str, str]:
    return "decoded", "the reference multiplies in FP32"
