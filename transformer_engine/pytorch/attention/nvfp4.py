"""The steps of NVFP4 attention's pre-pass, for callers who want the quantized operands.

Q, K and V are whole sequences, [batch, length, heads, width]. No gradient passes through.
"""

from __future__ import annotations

import torch
from torch import Tensor

from transformer_engine.pytorch.attention.backends.first_use import check_on_first_use
from transformer_engine.pytorch.attention.backends.layout import aligned
from transformer_engine.pytorch.attention.backends.native import nvfp4_operands as native
from transformer_engine.pytorch.attention.backends.native.attention import NVFP4
from transformer_engine.pytorch.attention.backends.reference.quantized import (
    nvfp4_operands as reference,
)
from transformer_engine.pytorch.attention.backends.reference.quantized.nvfp4_operands import (
    Nvfp4Operands,
    Nvfp4Tiles,
    Smoothing,
)
from transformer_engine.pytorch.attention.checks import check_qkv, check_tensor
from transformer_engine.pytorch.attention.interface import Inputs, problem_of
from transformer_engine.pytorch.parallel.collectives import eager

__all__ = ["Nvfp4Operands", "Nvfp4Tiles", "Smoothing", "dequantize", "quantize", "smooth"]


def _check(q: Tensor, k: Tensor, v: Tensor) -> None:
    check_qkv(check_tensor("query", q), check_tensor("key", k), check_tensor("value", v), False)
    if q.numel() == 0 or k.numel() == 0:
        raise ValueError(f"query is {list(q.shape)} and key {list(k.shape)}; neither may be empty")


def _heads_first(x: Tensor) -> Tensor:
    return x.detach().transpose(1, 2).float()


def smooth(q: Tensor, k: Tensor) -> tuple[Tensor, Tensor, Smoothing]:
    """Returns Q and K in FP32, centred and with balanced channels, and the Smoothing applied."""
    _check(q, k, k)
    q, k, smoothing = reference.smooth(_heads_first(q), _heads_first(k))
    return q.transpose(1, 2), k.transpose(1, 2), smoothing


@eager
def quantize(q: Tensor, k: Tensor, v: Tensor) -> Nvfp4Operands:
    """Smooths and rotates Q and K, transposes V, and rounds all three.

    The fused kernels do this where they can, and PyTorch elsewhere, to the same bytes.
    """
    _check(q, k, v)
    problem = problem_of(q, v, quantization="nvfp4_qk_pv")
    if NVFP4.why_not(problem) is not None:
        return reference.quantize(_heads_first(q), _heads_first(k), _heads_first(v))
    check_on_first_use(NVFP4, problem)
    with torch.no_grad():
        return native.quantize(problem, Inputs(aligned(q), aligned(k), aligned(v)))


def dequantize(operands: Nvfp4Operands) -> tuple[Tensor, Tensor, Tensor]:
    """Undoes every step of `quantize` but the rounding. The results are FP32."""
    if not isinstance(operands, Nvfp4Operands):
        raise TypeError(f"operands must be what quantize returns, not {type(operands).__name__}")
    q, k, v = reference.dequantize(operands)
    return q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
