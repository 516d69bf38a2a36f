"""NVFP4's 16-point random Hadamard transform, summed in the core's order."""

from __future__ import annotations

import torch
from torch import Tensor

from transformer_engine.common.spec import HADAMARD_SIGNS


def _butterflies(groups: Tensor) -> Tensor:
    groups = groups + 0.0  # sums start from +0
    for span in (1, 2, 4, 8):
        a, b = groups.unflatten(-1, (8 // span, 2, span)).unbind(-2)
        groups = torch.stack((a + b, a - b), dim=-2).flatten(-3)
    return groups


def _groups(lines: Tensor) -> Tensor:
    return torch.unflatten(lines, -1, (lines.shape[-1] // 16, 16))


def transform(lines: Tensor) -> Tensor:
    """Each group of 16 along the last axis, transformed in FP32 and rounded to BF16."""
    sums = _butterflies(_groups(lines) * (lines.new_tensor(HADAMARD_SIGNS) / 4))
    return sums.flatten(-2).bfloat16().float()


def inverse(lines: Tensor) -> Tensor:
    return (_butterflies(_groups(lines)) * (lines.new_tensor(HADAMARD_SIGNS) / 4)).flatten(-2)
