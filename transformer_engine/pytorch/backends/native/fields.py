"""Describes PyTorch's tensors to the core. This runs on every call, so it is kept lean."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from transformer_engine.common.library import (
    HOST,
    LAYOUTS,
    NARROW_DTYPES,
    SCALING_MODES,
    DType,
    core,
)
from transformer_engine.common.plan import PRECISIONS
from transformer_engine.common.spec import CastSpec
from transformer_engine.pytorch.backends.interface import Epilogue, Operand

if TYPE_CHECKING:
    from transformer_engine.common._core import CopyFields, GemmCall, QuantizeCall, TensorFields

_WIDE_DTYPES = {
    torch.float32: DType.kFloat32.value,
    torch.float16: DType.kFloat16.value,
    torch.bfloat16: DType.kBFloat16.value,
}


def index_of(device: torch.device) -> int:
    if device.type == "cpu":
        return HOST
    return torch.cuda.current_device() if device.index is None else device.index


def enter(index: int) -> int:
    """Returns the device's current stream. On the host, passes on PyTorch's thread count."""
    if index == HOST:
        core.set_host_threads(torch.get_num_threads())
        return 0
    # torch.cuda.current_stream() builds a Python object, at the cost of a kernel launch.
    return torch._C._cuda_getCurrentRawStream(index)


def matrix_fields(x: Tensor, index: int) -> TensorFields:
    rows, cols = x.shape
    row_stride, col_stride = x.stride()
    dtype, values = _WIDE_DTYPES[x.dtype], (x.data_ptr(), 0, 0)
    return index, dtype, 0, 0, False, rows, cols, row_stride, col_stride, values, None


@functools.cache
def format_fields(spec: CastSpec) -> tuple[int, int, int, int]:
    """The core's numbers for the element type, scaling mode, layout and scale type."""
    spec.validate()
    element, scale = NARROW_DTYPES[spec.element].value, NARROW_DTYPES[spec.scale].value
    return element, SCALING_MODES[spec.format], LAYOUTS[spec.layout], scale


def _copy_fields(operand: Operand | None) -> CopyFields | None:
    if operand is None:
        return None
    amax = operand.amax
    return operand.data.data_ptr(), operand.scale.data_ptr(), 0 if amax is None else amax.data_ptr()


def quantized_fields(first: Operand, index: int, second: Operand | None = None) -> TensorFields:
    """A tensor with one or both of its copies."""
    _, _, _, spec, columnwise, rows, cols = first
    dtype, scaling, layout, _ = format_fields(spec)
    row, col = _copy_fields(first), _copy_fields(second)
    if columnwise:
        row, col = col, row
    return index, dtype, scaling, layout, spec.hadamard, rows, cols, 0, 0, row, col


def quantize_call(
    x: Tensor, first: Operand, second: Operand | None, seed: Tensor | None, index: int
) -> QuantizeCall:
    spec = first.spec
    return (
        matrix_fields(x, index),
        quantized_fields(first, index, second),
        spec.block,
        format_fields(spec)[3],
        spec.square,
        spec.floor,
        spec.keep_nonfinite,
        0 if seed is None else seed.data_ptr(),
    )


def gemm_call(
    a: Operand, b: Operand, out: Tensor, precision: str, epilogue: Epilogue, index: int
) -> GemmCall:
    bias, alpha, beta = epilogue
    # cuBLAS sees every matrix transposed, so its A is our b.
    return (
        not b.columnwise,
        a.columnwise,
        quantized_fields(b, index),
        quantized_fields(a, index),
        matrix_fields(out, index),
        0 if bias is None else bias.data_ptr(),
        alpha,
        beta,
        PRECISIONS.index(precision),
    )
