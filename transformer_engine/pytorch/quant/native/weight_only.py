"""The core's GEMM of a few 16-bit rows and a quantized weight."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from transformer_engine.common.fields import tensor_fields
from transformer_engine.common.library import core
from transformer_engine.common.spec import CastSpec
from transformer_engine.pytorch.quant.interface import Operand
from transformer_engine.pytorch.quant.native.fields import (
    DTYPE_CODES,
    allocators,
    enter,
    matrix_fields,
    quantized_fields,
)

MOST_ROWS = 64  # kNVTEMaxWeightOnlyRows


@functools.cache
def takes(device: torch.device, spec: CastSpec, dtype: torch.dtype) -> bool:
    readable = (spec.format, spec.element) in (("nvfp4", "e2m1"), ("mxfp8", "e4m3"))
    is_16_bit = dtype in (torch.float16, torch.bfloat16)
    return device.type == "cuda" and is_16_bit and readable


def multiply(x: Tensor, w: Operand, bias: Tensor | None, out: Tensor) -> None:
    index = x.get_device()
    if x.stride(1) != 1:
        x = x.contiguous()
    rows, results = matrix_fields(x, index), matrix_fields(out, index)
    bias_address = 0 if bias is None else bias.data_ptr()
    weight, allocate = quantized_fields(w, index), allocators(index)[1]
    core.weight_only_gemm(rows, weight, bias_address, results, allocate, enter(index))


def multiply_contiguous(
    x: Tensor, spec: CastSpec, n: int, k: int, copy: tuple[int, int, int], bias: Tensor | None
) -> Tensor:
    """`multiply` with fewer calls, for a contiguous [..., k] x and the addresses of w's copy."""
    index, dtype, rows = x.get_device(), x.dtype, x.numel() // k
    empty, allocate = allocators(index)
    y = empty((rows, n), (n, 1), dtype)
    head = index, DTYPE_CODES[dtype], 0, 0, False, rows  # what `matrix_fields` starts with
    core.weight_only_gemm(
        (*head, k, k, 1, (x.data_ptr(), 0, 0), None, False),
        tensor_fields(spec, n, k, copy, None, index),
        0 if bias is None else bias.data_ptr(),
        (*head, n, n, 1, (y.data_ptr(), 0, 0), None, False),
        allocate,
        enter(index),
    )
    return y if x.dim() == 2 else y.view(*x.shape[:-1], n)
