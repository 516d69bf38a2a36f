"""One product y = x w^T + b, forward and backward: three casts and three products.

x is [M, K], w is [N, K], and y and dy are [M, N].
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from transformer_engine.common.plan import LinearPlan
from transformer_engine.pytorch.linear.sequences import Kernels
from transformer_engine.pytorch.quant import (
    Epilogue,
    Fusion,
    Operand,
    dequantize,
    plain_gemm_into,
    weight_only_gemm_into,
)

Kept = Operand | Tensor | None  # what the forward pass keeps of x or w


def multiply(
    kernels: Kernels,
    a: Operand,
    b: Operand,
    precision: str,
    target: Tensor | torch.dtype,
    epilogue: Epilogue,
) -> Tensor | None:
    """Into `target`, or into a new tensor of that dtype, which is then returned."""
    if isinstance(target, torch.dtype):
        return kernels.gemm(a, b, target, precision, epilogue.bias)
    kernels.gemm_into(a, b, target, precision, epilogue)
    return None


def forward(
    kernels: Kernels,
    x: Tensor,
    w: Tensor | Operand,
    bias: Tensor | None,
    y: Tensor | torch.dtype,
    fusion: Fusion,
    plan: LinearPlan,
    keep_x: bool,
    keep_w: bool,
) -> tuple[Tensor | None, Operand | None, Operand | None]:
    """y, and the copies of x and w that the gradients need. w may be a row copy already."""
    by_column = plan.backward_override is None
    x_row, x_col = kernels.quantize(x, plan.x, True, keep_x and by_column, fusion)
    w_row: Operand | None
    if isinstance(w, Operand):
        w_row, w_col = w, None
    else:
        w_fusion = Fusion(delayed=None if fusion.delayed is None else fusion.delayed.next())
        w_row, w_col = kernels.quantize(w, plan.w, True, keep_w and by_column, w_fusion)
    assert x_row is not None and w_row is not None
    made = multiply(kernels, x_row, w_row, plan.precision, y, Epilogue(bias))
    if by_column:
        return made, x_col, w_col
    return made, x_row if keep_x else None, w_row if keep_w else None


def backward(
    kernels: Kernels,
    dy: Tensor,
    fusion: Fusion,
    x_col: Operand | None,
    w_col: Operand | None,
    plan: LinearPlan,
    dx: Any,
    dw: Any,
    dw_beta: float,
    dbias: torch.dtype | None,
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """dx and dw, each if the copy that it needs was kept, and dbias. See `multiply` for targets.

    With an activation in `fusion`, dy is that activation's input, from which the cast makes dy.
    """
    sums = None if dbias is None else kernels.empty_vector(dy, dy.shape[1], dbias)
    fusion = Fusion(None, fusion.activation, fusion.gradient, sums, fusion.delayed)
    by_row = w_col is not None or x_col is None  # the sums come with a cast
    dy_row, dy_col = kernels.quantize(dy, plan.dy, by_row, x_col is not None, fusion)
    made_dx = made_dw = None
    if dy_row is not None and w_col is not None:  # [M, N] [K, N]^T
        made_dx = multiply(kernels, dy_row, w_col, plan.precision, dx, Epilogue())
    if dy_col is not None and x_col is not None:  # [N, M] [K, M]^T
        made_dw = multiply(kernels, dy_col, x_col, plan.precision, dw, Epilogue(beta=dw_beta))
    return made_dx, made_dw, sums


def widen(values: Tensor | Operand, dtype: torch.dtype) -> Tensor:
    if isinstance(values, Operand):
        return dequantize(values, dtype)
    return values.to(dtype)


def _multiply_wide(
    a: Tensor, b: Tensor, target: Tensor | torch.dtype, epilogue: Epilogue
) -> Tensor | None:
    made = isinstance(target, torch.dtype)
    out = a.new_empty(len(a), len(b), dtype=target) if isinstance(target, torch.dtype) else target
    plain_gemm_into(a, b, out, epilogue)
    return out if made else None


def wide_forward(
    x: Tensor, w: Tensor | Operand, bias: Tensor | None, y: Tensor | torch.dtype
) -> Tensor | None:
    """`forward` without casts."""
    dtype = y if isinstance(y, torch.dtype) else y.dtype
    if isinstance(w, Tensor):
        return _multiply_wide(x.to(dtype), w.to(dtype), y, Epilogue(bias))
    out = x.new_empty(x.shape[0], w.rows, dtype=y) if isinstance(y, torch.dtype) else y
    weight_only_gemm_into(x.to(dtype), w, bias, out)
    return None if out is y else out


def wide_backward(
    dy: Tensor, x: Kept, w: Kept, dx: Any, dw: Any, dw_beta: float, dbias: torch.dtype | None
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """`backward` without casts, in dy's dtype."""
    made_dx = made_dw = None
    if w is not None:
        made_dx = _multiply_wide(dy, widen(w, dy.dtype).T, dx, Epilogue())
    if x is not None:
        made_dw = _multiply_wide(dy.T, widen(x, dy.dtype).T, dw, Epilogue(beta=dw_beta))
    return made_dx, made_dw, None if dbias is None else dy.sum(0, dtype=dbias)
