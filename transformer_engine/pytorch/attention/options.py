"""Transformer Engine's names for formats and biases."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from transformer_engine.pytorch.runtime.operators import is_traced

FORMATS = ("sbhd", "bshd", "thd")
BIAS_TYPES = ("no_bias", "pre_scale_bias", "post_scale_bias", "alibi")


def default_alibi_slopes(heads: int, device: torch.device) -> Tensor:
    """The paper's: powers of 2^(-8 / n) for n heads, a power of two; further heads fall between."""
    n = 2 ** int(math.log2(heads))
    index = torch.arange(heads, dtype=torch.float32, device=device)
    return torch.exp2(torch.where(index < n, index + 1, index - n + 0.5) * (-8 / n))


def check_range(name: str, indices: Tensor, end: int) -> None:
    """Raises unless 0 <= index < end, if the values are on the host."""
    if indices.is_cpu and not is_traced(indices) and indices.numel():
        low, high = int(indices.min()), int(indices.max())
        if low < 0 or high >= end:
            raise ValueError(f"{name} range from {low} to {high}; expected 0 to {end - 1}")
