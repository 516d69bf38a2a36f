"""One weight's part in a call of `linear`: where its copies and scales come from, where its
gradient goes, and which of the passes of `product` that takes."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from transformer_engine.common.activations import Activation
from transformer_engine.common.plan import LinearPlan
from transformer_engine.pytorch.functional import product
from transformer_engine.pytorch.functional.product import Kept
from transformer_engine.pytorch.kernels import (
    Delayed,
    Fusion,
    Kernels,
    Norm,
    Operand,
    Quantized,
    is_traced,
    quantize,
    run_sequence,
)
from transformer_engine.pytorch.kernels.delayed import DelayedState


class Dense(NamedTuple):
    """A weight, its bias, and what travels with them."""

    weight: Tensor
    bias: Tensor | None = None
    copies: Quantized | None = None  # of the weight, if it need not be cast
    packed: bool = False  # those copies are all there is of the weight
    scaling: DelayedState | None = None
    product: int = 0  # which of `scaling`'s products this is
    delayed: Delayed | None = None  # its entry for this pass
    main_grad_beta: float | None = None  # weight.main_grad = dw + beta * weight.main_grad
    keep_input: bool = False  # keep x itself for backward, and cast it again there


class Wanted(NamedTuple):
    """The dtype of each gradient, or None if it is not needed."""

    dx: torch.dtype | None
    dw: torch.dtype | None
    dbias: torch.dtype | None


class Note(NamedTuple):
    """What backward needs to know, besides the tensors that were kept."""

    plan: LinearPlan | None  # None if it runs in high precision
    wanted: Wanted
    scaling: DelayedState | None
    product: int
    main_grad_of: Any  # the weight, if its gradient goes to its main_grad
    main_grad_beta: float


def _as(bias: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    if bias is None or (bias.dtype == dtype and bias.is_contiguous()):
        return bias
    return bias.to(dtype).contiguous()


def forward(
    x: Tensor,
    layer: Dense,
    plan: LinearPlan | None,
    y: Tensor | torch.dtype,
    wanted: Wanted,
    norm: Norm | None = None,
    activation: Activation | None = None,
) -> tuple[Any, Kept, Kept, Note]:
    """y (None if it was given), what is kept of x and of w, and a note for `backward`."""
    weight, bias, copies, packed, scaling, index, delayed, beta, keep_input = layer
    bias = _as(bias, y if isinstance(y, torch.dtype) else y.dtype)
    need_dx, need_dw = wanted.dx is not None, wanted.dw is not None
    w_row = None if copies is None else copies.row
    w_given = w_row if packed and w_row is not None else weight
    override = "high_precision" if plan is None else plan.backward_override
    x_kept: Kept = x if need_dw else None
    w_kept: Kept = w_given if need_dx else None

    if isinstance(y, Tensor) and x.shape[0] == 0:  # an idle expert
        made, w_kept, override = None, None, "high_precision"
    elif plan is None:
        made = product.wide_forward(x, w_given, bias, y)
    else:
        keep_x = need_dw and override != "high_precision" and not (keep_input and override is None)
        keep_w = need_dx and override != "high_precision"
        made, x_copy, w_copy = run_sequence(
            product.forward,
            *(x, weight if w_row is None else w_row, bias, y),
            *(
                Fusion(norm, activation, None, None, delayed),
                plan,
                keep_x,
                keep_w and copies is None,
            ),
        )
        if keep_x:
            x_kept = x_copy
        if keep_w:
            w_kept = w_copy if copies is None else w_row if override else copies.col

    note = Note(
        None if override else plan,
        wanted,
        None if delayed is None else scaling,
        index,
        weight if beta is not None and need_dw else None,
        beta or 0.0,
    )
    return made, x_kept, w_kept, note


def _main_grad(weight: Any) -> Tensor:
    main_grad = getattr(weight, "main_grad", None)
    if not isinstance(main_grad, Tensor):
        raise AttributeError(
            "fuse_wgrad_accumulation adds the gradient to weight.main_grad, which is not set; "
            "give each weight one, such as torch.zeros(weight.shape, device=weight.device)"
        )
    fits = main_grad.shape == weight.shape and main_grad.device == weight.device
    dtypes = (torch.float32, weight.dtype)
    if not (fits and main_grad.is_contiguous() and main_grad.dtype in dtypes):
        raise ValueError(
            f"weight.main_grad is {main_grad.dtype} {list(main_grad.shape)} on {main_grad.device}; "
            f"expected contiguous float32 or {weight.dtype} {list(weight.shape)} on {weight.device}"
        )
    return main_grad


def _placeholder_gradient(weight: Any) -> Tensor | None:
    """Megatron's hooks run only if the weight gets a gradient, which it then drops unread."""
    if not hasattr(weight, "grad_added_to_main_grad"):
        return None
    weight.grad_added_to_main_grad = True
    make = torch.zeros if getattr(weight, "zero_out_wgrad", False) else torch.empty
    return make(weight.shape, dtype=weight.dtype, device=weight.device)


def backward(
    dy: Tensor,
    x: Kept,
    w: Kept,
    note: Note,
    dx: Tensor | None = None,
    activation: Activation | None = None,
    y: Tensor | None = None,
) -> tuple[Any, Tensor | None, Tensor | None]:
    """dx (None if it was given), dw and dbias.

    With an activation, dy is the gradient of what that made of this product's output, `y`.
    """
    plan, wanted, scaling, index, weight, beta = note
    delayed = None if scaling is None else scaling.for_gradient(index)
    main_grad = None if weight is None else _main_grad(weight)
    if weight is not None and getattr(weight, "overwrite_main_grad", False):
        beta = 0.0
    targets = (wanted.dx if dx is None else dx, wanted.dw if main_grad is None else main_grad)

    if plan is None:
        made_dx, dw, dbias = product.wide_backward(dy, x, w, *targets, beta, wanted.dbias)
    else:
        assert w is None or isinstance(w, Operand)
        x_col = quantize(x, plan.x, False, True).col if isinstance(x, Tensor) else x
        fusion = Fusion(None, activation, None if y is None else dy, None, delayed)
        source = dy if y is None else y
        arguments = (source, fusion, x_col, w, plan, *targets, beta, wanted.dbias)
        if main_grad is None or is_traced(main_grad) or main_grad.data_ptr() % 16 == 0:
            made_dx, dw, dbias = run_sequence(product.backward, *arguments)
        else:
            made_dx, dw, dbias = product.backward(Kernels(), *arguments)
    return made_dx, dw if weight is None else _placeholder_gradient(weight), dbias
