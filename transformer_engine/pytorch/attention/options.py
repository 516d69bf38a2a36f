"""The formats and bias types of Transformer Engine, and the defaults of attention's options."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from transformer_engine.common.arguments import check_choice
from transformer_engine.common.plan import ATTENTION_QUANTIZATIONS
from transformer_engine.pytorch.runtime.checkpoints import pin_checkpoints
from transformer_engine.pytorch.runtime.state import this_thread

FORMATS = ("sbhd", "bshd", "thd")
BIAS_TYPES = ("no_bias", "pre_scale_bias", "post_scale_bias", "alibi")


def default_alibi_slopes(heads: int, device: torch.device) -> Tensor:
    """Returns the ALiBi paper's slopes: the powers of 2^(-8 / n) for n heads.

    If the number of heads is no power of two, the further heads' slopes fall between those.
    """
    n = 2 ** int(math.log2(heads))
    index = torch.arange(heads, dtype=torch.float32, device=device)
    return torch.exp2(torch.where(index < n, index + 1, index - n + 0.5) * (-8 / n))


def choose_quantization(asked: str | None) -> str:
    """None follows te.autocast."""
    if asked is None:
        pin_checkpoints()
        return this_thread().scope.setting.attention
    check_choice("quantization", asked, ("none", *ATTENTION_QUANTIZATIONS))
    return asked
