"""The core's casts."""

from __future__ import annotations

import torch
from torch import Tensor

from transformer_engine.common.library import core
from transformer_engine.common.spec import GEMM_PADDING, CastSpec, round_up
from transformer_engine.pytorch.backends.interface import Operand, Quantized, empty_operand
from transformer_engine.pytorch.backends.native.fields import (
    enter,
    matrix_fields,
    quantize_call,
    quantized_fields,
)


def quantize_into(x: Tensor, first: Operand, second: Operand | None, seed: Tensor | None) -> None:
    """Fills one or both copies of x."""
    index, x = x.get_device(), x.resolve_neg()
    core.quantize(quantize_call(x, first, second, seed, index), enter(index))


def quantize(x: Tensor, spec: CastSpec, row: bool, col: bool, seed: Tensor | None) -> Quantized:
    (rows, cols), device = x.shape, x.device
    first = empty_operand(spec, rows, cols, not row, device)
    second = empty_operand(spec, rows, cols, True, device) if row and col else None
    quantize_into(x, first, second, seed)
    return Quantized(first, second) if row else Quantized(None, first)


def dequantize(operand: Operand, dtype: torch.dtype) -> Tensor:
    out = operand.data.new_empty(operand.rows, operand.cols, dtype=dtype)
    index = out.get_device()
    core.dequantize(quantized_fields(operand, index), matrix_fields(out, index), enter(index))
    return out


def decode(operand: Operand, dtype: torch.dtype) -> Tensor:
    """Element times block scale: [lines, length padded to 32]."""
    out = operand.data.new_empty(operand.lines, round_up(operand.length, GEMM_PADDING), dtype=dtype)
    index = out.get_device()
    source = quantized_fields(operand, index)
    core.decode(source, operand.columnwise, matrix_fields(out, index), enter(index))
    return out
