"""The formats and bias types of Transformer Engine, and the defaults of attention's options."""

from __future__ import annotations

import math

import torch
from torch import Tensor

FORMATS = ("sbhd", "bshd", "thd")
BIAS_TYPES = ("no_bias", "pre_scale_bias", "post_scale_bias", "alibi")


def default_alibi_slopes(heads: int, device: torch.device) -> Tensor:
    """Returns the ALiBi paper's slopes: the powers of 2^(-8 / n) for n heads.

    If the number of heads is no power of two, the further heads' slopes fall between those.
    """
    n = 2 ** int(math.log2(heads))
    index = torch.arange(heads, dtype=torch.float32, device=device)
    return torch.exp2(torch.where(index < n, index + 1, index - n + 0.5) * (-8 / n))
