"""Plain PyTorch: the specification, the tests' oracle, and the path of last resort."""

from __future__ import annotations

import torch

from transformer_engine.pytorch.backends.reference.casts import dequantize, quantize
from transformer_engine.pytorch.backends.reference.products import gemm

__all__ = ["NAME", "dequantize", "gemm", "path", "quantize", "why_not"]

NAME = "reference"


def why_not(device: torch.device) -> str | None:
    return None


def path(device: torch.device, format: str, precision: str) -> tuple[str, str]:
    return "decoded", "the reference multiplies in FP32"
