"""Transformer Engine's names for formats, masks and biases."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from transformer_engine.common.arguments import check_choice
from transformer_engine.pytorch.kernels.operators import is_traced

FORMATS = ("sbhd", "bshd", "thd")
BIAS_TYPES = ("no_bias", "pre_scale_bias", "post_scale_bias", "alibi")


class MaskType(NamedTuple):
    padding: bool = False
    causal: bool = False
    bottom_right: bool = False
    arbitrary: bool = False


_MASK_TYPES = {
    "no_mask": MaskType(),
    "padding": MaskType(padding=True),
    "causal": MaskType(causal=True),
    "padding_causal": MaskType(padding=True, causal=True),
    "causal_bottom_right": MaskType(causal=True, bottom_right=True),
    "padding_causal_bottom_right": MaskType(padding=True, causal=True, bottom_right=True),
    "arbitrary": MaskType(arbitrary=True),
}
_OLD_NAMES = ("padding,causal", "causal,padding", "causal_padding")


def mask_type_of(name: str, value: str) -> MaskType:
    value = "padding_causal" if value in _OLD_NAMES else value
    check_choice(name, value, tuple(_MASK_TYPES))
    return _MASK_TYPES[value]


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
