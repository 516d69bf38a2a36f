"""quantize and dequantize."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from transformer_engine.common.spec import MAX_ELEMENTS, MAX_EXTENT, CastSpec
from transformer_engine.pytorch.backends.interface import (
    Operand,
    Quantized,
    draw_seed,
    empty_operand,
)
from transformer_engine.pytorch.kernels import operators
from transformer_engine.pytorch.kernels.routes import backend_for


def _run_quantize(
    x: Tensor, spec: CastSpec, row: bool, col: bool, seed: Tensor | None
) -> Quantized:
    rows, cols = x.shape
    if rows > MAX_EXTENT or cols > MAX_EXTENT or rows * cols > MAX_ELEMENTS:
        raise ValueError(
            f"cannot quantize a [{rows}, {cols}] matrix: each extent is limited to {MAX_EXTENT} "
            "and their product to 2^40"
        )
    return backend_for(x.device).quantize(x, spec, row, col, seed)


def _flat(copies: Quantized) -> list[Tensor]:
    return [tensor for copy in copies if copy is not None for tensor in operators.tensors_of(copy)]


def _quantize_flat(x: Tensor, spec: str, row: bool, col: bool, seed: Tensor | None) -> list[Tensor]:
    return _flat(_run_quantize(x, operators.spec_from_text(spec), row, col, seed))


def _quantize_fake(x: Tensor, spec: str, row: bool, col: bool, seed: Tensor | None) -> list[Tensor]:
    def empty(columnwise: bool) -> Operand:
        rows, cols = x.shape
        return empty_operand(operators.spec_from_text(spec), rows, cols, columnwise, x.device)

    return _flat(Quantized(empty(False) if row else None, empty(True) if col else None))


_QUANTIZE = operators.define(
    "quantize(Tensor x, str spec, bool row, bool col, Tensor? seed) -> Tensor[]",
    _quantize_flat,
    _quantize_fake,
)


def quantize(x: Tensor, spec: CastSpec, row: bool = True, col: bool = True) -> Quantized:
    """The row copy, the column copy or both of a high-precision matrix, from one read."""
    if not (row or col):
        return Quantized(None, None)
    seed = draw_seed(x.device) if spec.stochastic else None
    if not operators.is_traced(x):
        return _run_quantize(x, spec, row, col, seed)

    tensors = _QUANTIZE(x.detach(), operators.spec_to_text(spec), row, col, seed)
    rows, cols = x.shape
    count = len(tensors) // 2 if row and col else len(tensors)
    return Quantized(
        operators.operand_from(tensors[:count], spec, False, rows, cols) if row else None,
        operators.operand_from(tensors[-count:], spec, True, rows, cols) if col else None,
    )


def _run_dequantize(operand: Operand, dtype: torch.dtype) -> Tensor:
    return backend_for(operand.data.device).dequantize(operand, dtype)


def _dequantize_flat(dtype: torch.dtype, *operand: Any) -> Tensor:
    return _run_dequantize(operators.unflatten(*operand), dtype)


def _dequantize_fake(
    dtype: torch.dtype, tensors: list[Tensor], spec: str, columnwise: bool, shape: list[int]
) -> Tensor:
    return tensors[0].new_empty(shape, dtype=dtype)


_DEQUANTIZE = operators.define(
    f"dequantize(ScalarType dtype, {operators.operand_schema('x')}) -> Tensor",
    _dequantize_flat,
    _dequantize_fake,
)


def dequantize(operand: Operand, dtype: torch.dtype) -> Tensor:
    """The [rows, cols] matrix that a copy stands for."""
    if not operators.is_traced(operand.data):
        return _run_dequantize(operand, dtype)
    matrix: Tensor = _DEQUANTIZE(dtype, *operators.flatten(operand))
    return matrix
