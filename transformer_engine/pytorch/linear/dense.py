"""One weight's part in a call of `linear`: where its copies and scales come from, where its
gradient goes, and which of the passes of `product` that takes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from transformer_engine.common.activations import Activation
from transformer_engine.common.plan import LinearPlan
from transformer_engine.pytorch.linear import passes as product
from transformer_engine.pytorch.linear import sharded_passes
from transformer_engine.pytorch.linear.main_grad import (
    Accumulation,
    Handle,
    checked,
    placeholder_gradient,
    target_of,
)
from transformer_engine.pytorch.linear.passes import Kept
from transformer_engine.pytorch.linear.sequences import Kernels, run_sequence
from transformer_engine.pytorch.parallel.sharding import Sharding
from transformer_engine.pytorch.quant import Delayed, Fusion, Norm, Operand, Quantized, quantize
from transformer_engine.pytorch.quant.delayed.state import DelayedState
from transformer_engine.pytorch.runtime.operators import is_traced


class Dense(NamedTuple):
    """A weight, its bias, and what travels with them."""

    weight: Tensor
    bias: Tensor | None = None
    copies: Quantized | None = None  # of the weight, if it need not be cast
    packed: bool = False  # those copies are all there is of the weight
    scaling: DelayedState | None = None
    product: int = 0  # which of `scaling`'s products this is
    delayed: Delayed | None = None  # its entry for this pass
    accumulation: Accumulation | Handle | None = None  # if dw goes to weight.main_grad
    keep_input: bool = False  # keep x itself for backward, and cast it again there
    sharding: Sharding | None = None  # if other ranks hold the rest of this product
    watcher: Callable[[Tensor, Tensor], Tensor] | None = None  # sees x and y, and gives y back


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
    dy: Any  # the spec that those scales are for
    main_grad_of: Any  # the weight, if its gradient goes to its main_grad
    accumulation: Any
    sharding: Sharding | None

    def gradient_scales(self) -> Delayed | None:
        return None if self.scaling is None else self.scaling.for_gradient(self.product, self.dy)


class Result(NamedTuple):
    y: Any  # None if it was written to a given tensor
    x: Kept
    w: Kept
    note: Note


def bias_for(layer: Dense, y: Tensor | torch.dtype) -> Tensor | None:
    bias, dtype = layer.bias, y if isinstance(y, torch.dtype) else y.dtype
    if bias is None or (bias.dtype == dtype and bias.is_contiguous()):
        return bias
    return bias.to(dtype).contiguous()


def may_lack_scales(layer: Dense) -> bool:
    """Whether a forward cast may have to find its delayed scale, which no recording does."""
    return layer.delayed is not None and layer.delayed.may_lack_scales(layer.copies is None)


def _recorded(function: Callable[..., Sequence[Any]], can_record: bool, *arguments: Any) -> Any:
    return run_sequence(function, *arguments) if can_record else function(Kernels(), *arguments)


def _quantized_forward(
    x: Tensor,
    layer: Dense,
    plan: LinearPlan,
    y: Tensor | torch.dtype,
    fusion: Fusion,
    keep_x: bool,
    keep_w: bool,
) -> tuple[Tensor | None, Kept, Operand | None]:
    bias, copies = bias_for(layer, y), layer.copies
    w = layer.weight if copies is None else copies.row
    arguments = (x, w, bias, y, fusion, plan, keep_x, keep_w and copies is None)
    if layer.sharding is None:
        can_record = fusion.delayed is None or fusion.delayed.first_scales is None
        made, x_copy, w_copy = _recorded(product.forward, can_record, *arguments)
    else:
        made, x_copy, w_copy = sharded_passes.forward(layer.sharding, *arguments)
    if keep_w and copies is not None:
        w_copy = copies.col if plan.backward_override is None else copies.row
    return made, x_copy, w_copy


def note_for(layer: Dense, plan: LinearPlan | None, wanted: Wanted, cast: bool = True) -> Note:
    """Without `cast`, backward runs in high precision."""
    # An idle expert's scales are opened too, so that all ranks reduce the same ones.
    scaling, dy = (
        (None, None) if plan is None or layer.delayed is None else (layer.scaling, plan.dy)
    )
    weight = layer.weight if wanted.dw is not None and layer.accumulation is not None else None
    return Note(
        plan if cast else None,
        wanted,
        scaling,
        layer.product,
        dy,
        weight,
        layer.accumulation,
        layer.sharding,
    )


def forward(
    x: Tensor,
    layer: Dense,
    plan: LinearPlan | None,
    y: Tensor | torch.dtype,
    wanted: Wanted,
    norm: Norm | None = None,
    activation: Activation | None = None,
) -> Result:
    """Into `y`, or into a new tensor of that dtype."""
    need_dx, need_dw = wanted.dx is not None, wanted.dw is not None
    w: Tensor | Operand = layer.weight
    if layer.packed and layer.copies is not None and layer.copies.row is not None:
        w = layer.copies.row
    # Unless copies take their place, x and w themselves are kept.
    x_kept: Kept = x if need_dw else None
    w_kept: Kept = w if need_dx else None

    cast = False
    if isinstance(y, Tensor) and x.shape[0] == 0:  # an idle expert
        made, w_kept = None, None
    elif plan is None and layer.sharding is not None:
        made = sharded_passes.wide_forward(layer.sharding, x, w, bias_for(layer, y), y)
    elif plan is None:
        made = product.wide_forward(x, w, bias_for(layer, y), y)
    else:
        override = plan.backward_override
        keep_w = need_dx and override != "high_precision"
        keep_x = need_dw and (override == "dequantized" or not (override or layer.keep_input))
        delayed = layer.delayed
        if delayed is not None and not may_lack_scales(layer):
            delayed = delayed.at_front()
        fusion = Fusion(norm, activation, None, None, delayed)
        made, x_copy, w_copy = _quantized_forward(x, layer, plan, y, fusion, keep_x, keep_w)
        x_kept, w_kept = x_copy if keep_x else x_kept, w_copy if keep_w else w_kept
        cast = not override
    return Result(made, x_kept, w_kept, note_for(layer, plan, wanted, cast))


def main_grads_of(notes: Sequence[Note]) -> list[Tensor]:
    return [checked(note.main_grad_of) for note in notes if note.main_grad_of is not None]


def main_grad_for(note: Note, dy: Tensor) -> tuple[Tensor | None, float]:
    """The weight's main_grad, if the gradient goes there, and the factor on what that holds."""
    weight = note.main_grad_of
    return (None, 0.0) if weight is None else target_of(weight, note.accumulation, dy)


def is_aligned(main_grad: Tensor) -> bool:
    """As a recording needs it."""
    return is_traced(main_grad) or main_grad.data_ptr() % 16 == 0


def backward(
    dy: Tensor,
    x: Kept,
    w: Kept,
    note: Note,
    delayed: Delayed | None,
    dx: Tensor | None = None,
    activation: Activation | None = None,
    y: Tensor | None = None,
) -> tuple[Any, Tensor | None, Tensor | None]:
    """dx (None if it was given), dw and dbias.

    `delayed` is the note's gradient scales. With an activation, dy is the gradient of what that
    made of this product's output, `y`.
    """
    plan, wanted, weight = note.plan, note.wanted, note.main_grad_of
    main_grad, beta = main_grad_for(note, dy)
    targets = (wanted.dx if dx is None else dx, wanted.dw if main_grad is None else main_grad)
    sharding = note.sharding

    if plan is None:
        wide = (dy, x, w, *targets, beta, wanted.dbias)
        if sharding is None:
            made_dx, dw, dbias = product.wide_backward(*wide)
        else:
            made_dx, dw, dbias = sharded_passes.wide_backward(sharding, *wide)
    else:
        assert w is None or isinstance(w, Operand)
        x_col: Any = x
        if sharding is None and isinstance(x, Tensor):
            x_col = quantize(x, plan.x, False, True).col
        can_record = delayed is None or not delayed.may_lack_scales(False)
        if delayed is not None and can_record:
            delayed = delayed.at_front()
        fusion = Fusion(None, activation, None if y is None else dy, None, delayed)
        source = dy if y is None else y
        arguments = (source, fusion, x_col, w, plan, *targets, beta, wanted.dbias)
        if sharding is not None:
            made_dx, dw, dbias = sharded_passes.backward(sharding, *arguments)
        else:
            can_record = can_record and (main_grad is None or is_aligned(main_grad))
            made_dx, dw, dbias = _recorded(product.backward, can_record, *arguments)
    return made_dx, dw if weight is None else placeholder_gradient(weight), dbias
