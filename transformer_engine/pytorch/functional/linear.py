"""A quantized linear layer: three casts and three products.

x is [M, K], w is [N, K], and y and dy are [M, N].
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from transformer_engine.common.plan import LinearPlan
from transformer_engine.pytorch.kernels import Kernels, Operand, place, run_sequence


def _tensors(copy: Operand | None) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    return (None, None, None) if copy is None else (copy.data, copy.scale, copy.amax)


def _forward(
    kernels: Kernels,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    plan: LinearPlan,
    dtype: torch.dtype,
    need_dx: bool,
    need_dw: bool,
) -> tuple[Tensor | None, ...]:
    """y, then the tensors of the column copies of x and w, which the gradients need."""
    x_row, x_col = kernels.quantize(x, plan.x, col=need_dw)
    w_row, w_col = kernels.quantize(w, plan.w, col=need_dx)
    assert x_row is not None and w_row is not None
    y = kernels.gemm(x_row, w_row, dtype, plan.precision, bias)
    return y, *_tensors(x_col), *_tensors(w_col)


def _backward(
    kernels: Kernels,
    dy: Tensor,
    x_data: Tensor | None,
    x_scale: Tensor,
    x_amax: Tensor | None,
    w_data: Tensor | None,
    w_scale: Tensor,
    w_amax: Tensor | None,
    plan: LinearPlan,
    k: int,
    x_dtype: torch.dtype,
    w_dtype: torch.dtype,
) -> tuple[Tensor | None, Tensor | None]:
    """dx and dw, each if the copy that it needs was kept."""
    m, n = dy.shape
    dx = dw = None
    dy_row, dy_col = kernels.quantize(dy, plan.dy, row=w_data is not None, col=x_data is not None)
    if dy_row is not None and w_data is not None:
        w_col = Operand(w_data, w_scale, w_amax, plan.w, True, n, k)
        dx = kernels.gemm(dy_row, w_col, x_dtype, plan.precision)  # [M, N] [K, N]^T
    if dy_col is not None and x_data is not None:
        x_col = Operand(x_data, x_scale, x_amax, plan.x, True, m, k)
        dw = kernels.gemm(dy_col, x_col, w_dtype, plan.precision)  # [N, M] [K, M]^T
    return dx, dw


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, w: Tensor, bias: Tensor | None, plan: LinearPlan, dtype: torch.dtype
    ) -> Any:
        need_dx, need_dw = ctx.needs_input_grad[:2]
        y, *kept = run_sequence(_forward, (x, w, _as(bias, dtype)), (plan, dtype, need_dx, need_dw))
        ctx.save_for_backward(*kept)
        ctx.settings = plan, x.shape[1], x.dtype, w.dtype
        ctx.bias_dtype = None if bias is None else bias.dtype
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise NotImplementedError(
                "create_graph=True needs a second derivative, which a quantized layer does not "
                "have; run the layer under autocast(enabled=False)"
            )
        if not torch.compiler.is_compiling() and dy._is_zerotensor():
            dy = torch.zeros(dy.shape, dtype=dy.dtype, device=dy.device)  # that kind has no memory
        # A saved-tensor hook need not give back the same strides.
        kept = [tensor if tensor is None else tensor.contiguous() for tensor in ctx.saved_tensors]
        dx, dw = run_sequence(_backward, (dy, *kept), ctx.settings)
        dbias = dy.sum(0, dtype=ctx.bias_dtype) if ctx.needs_input_grad[2] else None
        return dx, dw, dbias, None, None


# `apply` without its Python wrapper, which only serves transforms that are refused below.
_apply_eagerly = super(torch.autograd.Function, _Linear).apply


def _as(bias: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    if bias is None or (bias.dtype == dtype and bias.is_contiguous()):
        return bias
    return bias.to(dtype).contiguous()


def _check_operands(x: Tensor, w: Tensor, bias: Tensor | None) -> None:
    """Parameters can be reassigned, and native code reads whatever it is pointed at."""
    if bias is not None and (bias.shape != w.shape[:1] or bias.device != x.device):
        raise ValueError(
            f"bias is {list(bias.shape)} on {bias.device}; expected [{w.shape[0]}] on {x.device}"
        )
    if x.layout != torch.strided or w.layout != torch.strided:
        raise TypeError(f"inp is {x.layout} and weight is {w.layout}; both must be dense")


def _refuse_transforms() -> None:
    """These would pass over the kernels, and some without a word."""
    if (
        torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or torch._C._is_tracing()
    ):
        raise NotImplementedError(
            "a quantized layer does not support torch.func, forward-mode gradients or "
            "torch.jit.trace; run it under autocast(enabled=False)"
        )


def linear(
    x: Tensor, w: Tensor, bias: Tensor | None, plan: LinearPlan | None, dtype: torch.dtype
) -> Tensor:
    """x w^T + bias over x's last axis, in `dtype`. Without a plan nothing is quantized."""
    if plan is None:
        return torch.nn.functional.linear(x, w, bias)
    compiling = torch.compiler.is_compiling()
    if not compiling:
        _refuse_transforms()
    _check_operands(x, w, bias)
    if x.dim() != 2:
        leading = x.shape[:-1]
        y: Tensor = linear(x.reshape(leading.numel(), x.shape[-1]), w, bias, plan, dtype)
        return y.view(*leading, w.shape[0])

    plan = place(plan, x.device)
    if torch.is_grad_enabled():
        y = (_Linear.apply if compiling else _apply_eagerly)(x, w, bias, plan, dtype)
    else:
        y = run_sequence(_forward, (x, w, _as(bias, dtype)), (plan, dtype, False, False))[0]
    return y
