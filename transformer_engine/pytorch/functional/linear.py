"""A quantized linear layer: three casts and three products."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from transformer_engine.common.plan import LinearPlan
from transformer_engine.pytorch.kernels import Operand, gemm, place, quantize

_NOTHING = (None, None, None)


def _forward(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    plan: LinearPlan,
    dtype: torch.dtype,
    need_dx: bool,
    need_dw: bool,
) -> tuple[Tensor, Operand | None, Operand | None]:
    """The output, and the column copies of x and w that the gradients need."""
    x_row, x_col = quantize(x, plan.x, col=need_dw)
    w_row, w_col = quantize(w, plan.w, col=need_dx)
    assert x_row is not None and w_row is not None
    if bias is not None and (bias.dtype != dtype or not bias.is_contiguous()):
        bias = bias.to(dtype).contiguous()
    return gemm(x_row, w_row, dtype, plan.precision, bias), x_col, w_col


class _Linear(torch.autograd.Function):
    """x is [M, K], w is [N, K], and y and dy are [M, N]."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, w: Tensor, bias: Tensor | None, plan: LinearPlan, dtype: torch.dtype
    ) -> Tensor:
        need_dx, need_dw = ctx.needs_input_grad[:2]
        y, x_col, w_col = _forward(x, w, bias, plan, dtype, need_dx, need_dw)
        ctx.save_for_backward(*(x_col or _NOTHING)[:3], *(w_col or _NOTHING)[:3])
        ctx.plan, ctx.k = plan, x.shape[1]
        ctx.dtypes = x.dtype, w.dtype, None if bias is None else bias.dtype
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise NotImplementedError(
                "create_graph=True needs a second derivative, which a quantized layer does not "
                "have; run the layer under autocast(enabled=False)"
            )
        need_dx, need_dw, need_dbias = ctx.needs_input_grad[:3]
        x_data, x_scale, x_amax, w_data, w_scale, w_amax = ctx.saved_tensors
        plan, (m, n), k = ctx.plan, dy.shape, ctx.k
        x_dtype, w_dtype, bias_dtype = ctx.dtypes

        dx = dw = dbias = None
        dy_row, dy_col = quantize(dy, plan.dy, row=need_dx, col=need_dw)
        if dy_row is not None:
            w_col = Operand(w_data, w_scale, w_amax, plan.w, True, n, k)
            dx = gemm(dy_row, w_col, x_dtype, plan.precision)  # [M, N] [K, N]^T
        if dy_col is not None:
            x_col = Operand(x_data, x_scale, x_amax, plan.x, True, m, k)
            dw = gemm(dy_col, x_col, w_dtype, plan.precision)  # [N, M] [K, M]^T
        if need_dbias:
            dbias = dy.sum(0, dtype=bias_dtype)
        return dx, dw, dbias, None, None


def _check_operands(x: Tensor, w: Tensor, bias: Tensor | None) -> None:
    """Parameters can be reassigned, and native code reads whatever it is pointed at."""
    if bias is not None and (bias.shape != w.shape[:1] or bias.device != x.device):
        raise ValueError(
            f"bias is {list(bias.shape)} on {bias.device}; expected [{w.shape[0]}] on {x.device}"
        )
    if x.layout != torch.strided or w.layout != torch.strided:
        raise TypeError(f"inp is {x.layout} and weight is {w.layout}; both must be dense")


def linear(
    x: Tensor, w: Tensor, bias: Tensor | None, plan: LinearPlan | None, dtype: torch.dtype
) -> Tensor:
    """x w^T + bias over x's last axis, in `dtype`. Without a plan nothing is quantized."""
    if plan is None:
        return torch.nn.functional.linear(x, w, bias)
    _check_operands(x, w, bias)
    if x.dim() != 2:
        leading = x.shape[:-1]
        y = linear(x.reshape(leading.numel(), x.shape[-1]), w, bias, plan, dtype)
        return y.view(*leading, w.shape[0])

    plan = place(plan, x.device)
    if not torch.is_grad_enabled():
        return _forward(x, w, bias, plan, dtype, False, False)[0]
    y = _Linear.apply(x, w, bias, plan, dtype)
    return y
