"""general_gemm: one GEMM of quantized or plain tensors, outside autograd."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from transformer_engine.common.arguments import check_choice, refuse
from transformer_engine.pytorch import quant
from transformer_engine.pytorch.quant import Epilogue, Operand
from transformer_engine.pytorch.quantization import get_matmul_precision
from transformer_engine.pytorch.tensor.arguments import check_tensor
from transformer_engine.pytorch.tensor.storage import (
    QuantizedTensorStorage,
    as_matrix_shape,
    check_high_precision,
)
from transformer_engine.pytorch.tensor.values import StandIn


class _Side(NamedTuple):
    """An operand of the GEMM, as lines that run along the reduction dimension."""

    lines: Operand | Tensor
    extent: int
    length: int
    dtype: torch.dtype
    device: torch.device
    format: str


def _side(name: str, tensor: object, columnwise: bool, layout: str) -> _Side:
    if isinstance(tensor, QuantizedTensorStorage):
        copy = tensor.operand(columnwise)
        if copy is None:
            side = "columnwise" if columnwise else "rowwise"
            raise ValueError(
                f"layout {layout} needs the {side} copy of {name}, which is missing; blocks must "
                f"run along the summed axis, so quantize {name} with {side}=True"
            )
        return _Side(
            copy, copy.lines, copy.length, tensor._dtype, copy.data.device, copy.spec.format
        )
    tensor = check_tensor(name, tensor)
    check_high_precision(f"the dtype of {name}", tensor.dtype)
    matrix = tensor.reshape(as_matrix_shape(tensor.shape))
    lines = matrix.T if columnwise else matrix
    return _Side(lines, len(lines), lines.shape[1], lines.dtype, lines.device, str(lines.dtype))


def _check_pair(a: _Side, b: _Side, layout: str) -> None:
    if a.format != b.format:
        raise TypeError(f"A is {a.format} but B is {b.format}")
    if a.device != b.device:
        raise ValueError(f"A is on {a.device} but B is on {b.device}")
    if a.length != b.length:
        raise ValueError(f"in layout {layout}, A sums over {a.length} values but B over {b.length}")
    a_transformed, b_transformed = (
        isinstance(lines, Operand) and lines.columnwise and lines.spec.hadamard
        for lines in (a.lines, b.lines)
    )
    if a_transformed != b_transformed:
        raise ValueError(
            f"in layout {layout} only {'A' if a_transformed else 'B'} carries the Hadamard "
            "transform (with_rht), which cancels only if both operands do"
        )


def _check_plain(name: str, tensor: object, shape: tuple[int, ...], device: torch.device) -> None:
    if not isinstance(tensor, Tensor) or isinstance(tensor, StandIn):
        raise TypeError(f"{name} must be a plain tensor, not {type(tensor).__name__}")
    check_high_precision(f"the dtype of {name}", tensor.dtype)
    if as_matrix_shape(tensor.shape) != as_matrix_shape(shape) or tensor.device != device:
        raise ValueError(
            f"{name} is {list(tensor.shape)} on {tensor.device}; expected {list(shape)} on {device}"
        )


@torch.no_grad()
def general_gemm(
    A: Tensor | QuantizedTensorStorage,
    B: Tensor | QuantizedTensorStorage,
    out_dtype: torch.dtype | None = None,
    quantization_params: object = None,
    gelu: bool = False,
    gelu_in: Tensor | None = None,
    alpha: float = 1.0,
    beta: float | None = None,
    accumulate: bool = False,
    layout: str = "TN",
    out: Tensor | None = None,
    bias: Tensor | None = None,
    use_split_accumulator: bool = False,
    grad: bool = False,
    ub: object = None,
    ub_type: object = None,
    extra_output: Tensor | None = None,
    bulk_overlap: bool = False,
) -> tuple[Tensor, None, None, None]:
    """Returns (alpha * product + beta * out + bias, None, None, None).

    The layout follows cuBLAS, which sees every matrix transposed. The product is B A^T for "TN",
    B A for "NN", B^T A for "NT" and B^T A^T for "TT". `accumulate` adds to `out`, with beta 1
    unless given. `use_split_accumulator` rules out the "fast" matmul precision for this call.
    """
    refuse(
        "general_gemm",
        quantization_params=(quantization_params, None),
        gelu=(bool(gelu), False),
        gelu_in=(gelu_in, None),
        grad=(grad and bias is not None, False),
        ub=(ub, None),
        ub_type=(ub_type, None),
        extra_output=(extra_output, None),
        bulk_overlap=(bulk_overlap, False),
    )
    check_choice("layout", layout, ("TN", "NN", "NT", "TT"))
    a, b = _side("A", A, layout[0] == "N", layout), _side("B", B, layout[1] == "T", layout)
    _check_pair(a, b, layout)
    if accumulate and out is None:
        raise ValueError("accumulate=True needs out")
    if beta and not accumulate:
        raise ValueError(f"beta={beta} needs accumulate=True")

    shape = (b.extent, a.extent) if layout[1] == "T" else (*B.size()[:-1], a.extent)
    if out is None:
        check_high_precision("out_dtype", out_dtype or a.dtype)
        out = torch.empty(shape, dtype=out_dtype or a.dtype, device=a.device)
    _check_plain("out", out, shape, a.device)
    if not out.is_contiguous() or out_dtype not in (None, out.dtype):
        raise ValueError(f"out must be contiguous and have out_dtype {out_dtype or out.dtype}")
    if bias is not None:
        _check_plain("bias", bias, (a.extent,), a.device)
        bias = bias.new_empty(a.extent, dtype=out.dtype).copy_(bias.view(-1))  # may alias out

    epilogue = Epilogue(bias, float(alpha), float(accumulate if beta is None else beta))
    precision = get_matmul_precision()
    if use_split_accumulator and precision == "fast":
        precision = "default"
    target = out.view(b.extent, a.extent)
    if isinstance(a.lines, Operand) and isinstance(b.lines, Operand):
        quant.gemm_into(b.lines, a.lines, target, precision, epilogue)
    elif isinstance(a.lines, Tensor) and isinstance(b.lines, Tensor):
        quant.plain_gemm_into(b.lines, a.lines, target, epilogue)
    return out, None, None, None
