"""Runs a dense layer or a group of experts one cast and one GEMM at a time.

This works on every back end, under torch.compile and with collectives. For each weight it chooses
among the functions of `passes` and `sharded_passes`. In a group, expert i takes the rows from
offsets[i] to offsets[i + 1]; a dense layer has one weight and no offsets.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from transformer_engine.common.activations import Activation
from transformer_engine.pytorch.linear import passes, sharded_passes
from transformer_engine.pytorch.linear.arguments import BackwardInfo, WeightArgs
from transformer_engine.pytorch.linear.main_grad import (
    are_distinct,
    placeholder_gradient,
    target_of,
)
from transformer_engine.pytorch.linear.passes import Gradients, Saved, Target
from transformer_engine.pytorch.quant import Delayed, Fusion, Norm, Operand
from transformer_engine.pytorch.runtime.operators import is_traced
from transformer_engine.pytorch.runtime.streams import side_by_side


def _forward_of_weight(
    x: Tensor, args: WeightArgs, info: BackwardInfo, y: Target, fusion: Fusion
) -> tuple[Any, Saved, Saved]:
    """Returns y, or None if it was given, and what backward needs of x and w."""
    plan, copies, sharding = info.plan, args.copies, args.sharding
    need_dx, need_dw = info.dx is not None, info.dw is not None
    w: Any = args.weight if copies is None else copies.row
    # Unless copies take their place, x and w themselves are saved.
    x_saved: Saved = x if need_dw else None
    w_saved: Saved = (w if args.is_quantized else args.weight) if need_dx else None
    if isinstance(y, Tensor) and x.shape[0] == 0:  # an idle expert
        return None, x_saved, None

    bias = args.bias_as(y if isinstance(y, torch.dtype) else y.dtype)
    if plan is None and sharding is None:
        return passes.high_precision_forward(x, w, bias, y), x_saved, w_saved
    if plan is None:
        assert sharding is not None
        return sharded_passes.high_precision_forward(sharding, x, w, bias, y), x_saved, w_saved

    override = plan.backward_override
    save_w = need_dx and override != "high_precision"
    save_x = need_dw and (override == "dequantized" or not (override or args.save_input))
    arguments = (x, w, bias, y, fusion, plan, save_x, save_w and copies is None)
    x_copy: Saved
    if sharding is None:
        made, x_copy, w_copy = passes.forward(*arguments)
    else:
        made, x_copy, w_copy = sharded_passes.forward(sharding, *arguments)
    if copies is not None:
        w_copy = copies.col if override is None else copies.row
    return made, x_copy if save_x else x_saved, w_copy if save_w else w_saved


def _backward_of_weight(
    dy: Tensor, x: Saved, w: Saved, info: BackwardInfo, dx: Any, fusion: Fusion, cast: bool
) -> Gradients:
    """Returns dx, or None if it was given, dw and dbias. An idle expert runs without `cast`."""
    plan, weight, sharding = info.plan, info.main_grad_of, info.sharding
    dw, beta = (info.dw, 0.0) if weight is None else target_of(weight, info.accumulation, dy)
    if cast and plan is not None and plan.backward_override is None:
        assert w is None or isinstance(w, Operand)
        arguments = (dy, fusion, x, w, plan, dx, dw, beta, info.dbias)
        if sharding is None:
            made = passes.backward(*arguments)
        else:
            made = sharded_passes.backward(sharding, *arguments)
    elif sharding is None:
        made = passes.high_precision_backward(dy, x, w, dx, dw, beta, info.dbias)
    else:
        made = sharded_passes.high_precision_backward(sharding, dy, x, w, dx, dw, beta, info.dbias)
    return made if weight is None else (made[0], placeholder_gradient(weight), made[2])


def _queue_scale_tests(entries: Sequence[Delayed | None], offsets: Sequence[int], w: bool) -> None:
    """Finds which delayed scales have a history, on the calling stream and before the experts."""
    for index, entry in enumerate(() if torch.compiler.is_compiling() else entries):
        if entry is not None and offsets[index] < offsets[index + 1]:
            entry.may_lack_scales(w)


def forward(
    x: Tensor,
    weights: Sequence[WeightArgs],
    infos: Sequence[BackwardInfo],
    offsets: Sequence[int] | None,
    dtype: torch.dtype,
    norm: Norm | None,
    activation: Activation | None,
) -> tuple[Tensor, list[Any]]:
    """Returns y and the saved values: x, then w, for each weight in turn."""
    if offsets is None:
        fusion = Fusion(norm, activation, None, None, weights[0].delayed)
        made, x_saved, w_saved = _forward_of_weight(x, weights[0], infos[0], dtype, fusion)
        return made, [x_saved, w_saved]

    y = x.new_empty(len(x), weights[0].weight.shape[0], dtype=dtype)
    casts_w = any(args.copies is None for args in weights)
    _queue_scale_tests([args.delayed for args in weights], offsets, casts_w)

    def expert(index: int) -> tuple[Any, Saved, Saved]:
        rows, args = slice(offsets[index], offsets[index + 1]), weights[index]
        return _forward_of_weight(
            x[rows], args, infos[index], y[rows], Fusion(delayed=args.delayed)
        )

    results = side_by_side(x, len(weights), expert)
    return y, [saved for _, x_saved, w_saved in results for saved in (x_saved, w_saved)]


def backward(
    dy: Tensor,
    saved: Sequence[Any],
    infos: Sequence[BackwardInfo],
    offsets: Sequence[int] | None,
    scales: Sequence[Delayed | None],
    width: int,
    activation: Activation | None,
    y: Tensor | None,
) -> list[Tensor | None]:
    """Returns dx, which is [M, width], then dw and dbias for each weight in turn.

    With an activation, dy is the gradient of what that made of the layer's output `y`.
    """
    dtype = infos[0].dx
    if offsets is None:
        fusion = Fusion(None, activation, None if y is None else dy, None, scales[0])
        source = dy if y is None else y
        return list(_backward_of_weight(source, saved[0], saved[1], infos[0], dtype, fusion, True))

    dx = None if dtype is None else dy.new_empty(len(dy), width, dtype=dtype)
    _queue_scale_tests(scales, offsets, False)

    def expert(index: int) -> Gradients:
        first, last = offsets[index], offsets[index + 1]
        x, w, own_dx = (
            saved[2 * index],
            saved[2 * index + 1],
            None if dx is None else dx[first:last],
        )
        fusion = Fusion(delayed=scales[index])
        return _backward_of_weight(dy[first:last], x, w, infos[index], own_dx, fusion, first < last)

    independent = is_traced(dy) or are_distinct([info.main_grad_of for info in infos])
    results = side_by_side(dy, len(infos), expert, independent)
    return [dx, *[gradient for _, dw, dbias in results for gradient in (dw, dbias)]]
