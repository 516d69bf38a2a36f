"""High-precision rows times a quantized weight.

On a GPU, a few rows are multiplied by the weight's bytes as they are stored. Any other GEMM
dequantizes the weight for the time of the call.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from transformer_engine.common.spec import CastSpec
from transformer_engine.pytorch.quant import native, operators
from transformer_engine.pytorch.quant.casts import dequantize
from transformer_engine.pytorch.quant.first_use import check_weight_only
from transformer_engine.pytorch.quant.gemms import plain_gemm_into
from transformer_engine.pytorch.quant.interface import Epilogue, Operand
from transformer_engine.pytorch.quant.native import weight_only
from transformer_engine.pytorch.quant.routes import backend_for
from transformer_engine.pytorch.runtime.operators import define, is_traced


def has_weight_only_kernel(device: torch.device, spec: CastSpec, dtype: torch.dtype) -> bool:
    return weight_only.takes(device, spec, dtype) and backend_for(device).NAME == native.NAME


def _run(x: Tensor, w: Operand, bias: Tensor | None, out: Tensor) -> None:
    device, dtype = x.device, x.dtype
    if x.shape[0] <= weight_only.MOST_ROWS and has_weight_only_kernel(device, w.spec, dtype):
        check_weight_only(device, w.spec, dtype)
        weight_only.multiply(x, w, bias, out)
    else:
        plain_gemm_into(x, dequantize(w, dtype), out, Epilogue(bias))


def _run_flat(out: Tensor, x: Tensor, bias: Tensor | None, *flat: Any) -> None:
    _run(x, operators.unflatten(*flat), bias, out)


# The choice is made inside the operator, so that compiled code serves any number of rows.
_WEIGHT_ONLY_GEMM_INTO = define(
    "weight_only_gemm_into(Tensor(a!) out, Tensor x, Tensor? bias, "
    f"{operators.operand_schema('w')}) -> ()",
    _run_flat,
    lambda *arguments: None,
)


def weight_only_gemm_into(x: Tensor, w: Operand, bias: Tensor | None, out: Tensor) -> None:
    """out = x w^T + bias, for a row copy w. The others share a dtype, and bias is contiguous."""
    if is_traced(x) or is_traced(w.data):
        _WEIGHT_ONLY_GEMM_INTO(out, x, bias, *operators.flatten(w))
    else:
        _run(x, w, bias, out)
