"""The autograd function of `fused_moe`. When it is traced, each pass is one operator."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from transformer_engine.common.activations import Activation
from transformer_engine.pytorch.linear import main_grad
from transformer_engine.pytorch.linear.grouped_function import readable_gradient
from transformer_engine.pytorch.linear.main_grad import Accumulation, Handle
from transformer_engine.pytorch.moe import fused_pass
from transformer_engine.pytorch.moe.fused_pass import Needs, Options, Target
from transformer_engine.pytorch.quant.grouped import operators
from transformer_engine.pytorch.quant.grouped.steps import is_transposed
from transformer_engine.pytorch.quant.interface import draw_seed
from transformer_engine.pytorch.quant.operators import plan_from_text, plan_to_text
from transformer_engine.pytorch.runtime.operators import define, is_traced
from transformer_engine.pytorch.tensor.stack import QuantizedStack


class MainGrad(NamedTuple):
    """Says that a weight's gradient goes to `owner.main_grad`."""

    owner: Tensor
    accumulation: Accumulation | Handle


# The operators

_OPTIONS = (
    "str plan, ScalarType dtype, str function, bool gated, float alpha, float limit, float offset, "
    "bool interleaved, bool[] needs"
)


def _flatten(options: Options) -> tuple[Any, ...]:
    plan, dtype, activation, interleaved, needs = options
    return plan_to_text(plan), dtype, *activation, interleaved, list(needs)


def _unflatten(flat: Sequence[Any]) -> Options:
    plan, dtype, *activation, interleaved, needs = flat
    return Options(plan_from_text(plan), dtype, Activation(*activation), interleaved, Needs(*needs))


def _forward_flat(
    x: Tensor, w1: Tensor, w2: Tensor, b1: Tensor | None, p: Tensor, ids: Tensor, *options: Any
) -> list[Tensor]:
    results = fused_pass.forward(x, w1, w2, b1, p, ids, _unflatten(options))
    return list(operators.with_placeholders(results, x))


def _backward_flat(
    dy: Tensor,
    saved: list[Tensor | None],
    seeds: Tensor | None,
    weight_dtype: torch.dtype,
    transposed: list[bool],
    main_grad1: Tensor | None,
    main_grad2: Tensor | None,
    accumulate: list[bool],
    *options: Any,
) -> tuple[Tensor, ...]:
    fields = zip(transposed, (main_grad1, main_grad2), accumulate, strict=True)
    targets = [Target(weight_dtype, *own) for own in fields]
    gradients = fused_pass.backward(dy, list(saved), seeds, targets, _unflatten(options))
    return operators.with_placeholders(gradients, dy)


_FORWARD = define(
    f"fused_moe(Tensor x, Tensor w1, Tensor w2, Tensor? b1, Tensor p, Tensor ids, {_OPTIONS}) "
    "-> Tensor[]",
    _forward_flat,
    _forward_flat,
)
_BACKWARD = define(
    "fused_moe_backward(Tensor dy, Tensor?[] saved, Tensor? seeds, ScalarType weight_dtype, "
    "bool[] transposed, Tensor(a!)? main_grad1, Tensor(b!)? main_grad2, bool[] accumulate, "
    f"{_OPTIONS}) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    _backward_flat,
    _backward_flat,
)


def _widened(tensor: Any) -> Any:
    return tensor.dequantize() if isinstance(tensor, QuantizedStack) else tensor


def run_forward(
    x: Tensor, w1: Tensor, w2: Tensor, b1: Tensor | None, p: Tensor, ids: Tensor, options: Options
) -> list[Any]:
    w1, w2 = _widened(w1), _widened(w2)
    if not (is_traced(x) or is_traced(w1) or is_traced(w2)):
        return fused_pass.forward(x, w1, w2, b1, p, ids, options)
    tensors = operators.detached((x, w1, w2, b1, p, ids))
    return operators.without_placeholders(_FORWARD(*tensors, *_flatten(options)))


def _run_backward(
    dy: Tensor, saved: list[Any], seeds: Tensor | None, targets: list[Target], options: Options
) -> list[Tensor | None]:
    if not is_traced(dy):
        return fused_pass.backward(dy, saved, seeds, targets, options)
    first, second = targets
    gradients = _BACKWARD(
        dy,
        operators.detached(saved),
        seeds,
        first.dtype,
        [first.transposed, second.transposed],
        first.main_grad,
        second.main_grad,
        [first.accumulate, second.accumulate],
        *_flatten(options),
    )
    return operators.without_placeholders(gradients)


# The function


def _inputs_to_save(x: Tensor, w1: Tensor, w2: Tensor, options: Options) -> list[Tensor | None]:
    """Backward multiplies the inputs themselves only if it has no copies of them."""
    plan, needs = options.plan, options.needs
    of_x, of_w = (None, None) if plan is None else plan.saved_copies()
    weights = [None, None] if of_w else [w1 if needs.dx else None, w2 if needs.g else None]
    return [x if needs.dw1 and not of_x else None, *weights]


class FusedMoE(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        w1: Tensor,
        w2: Tensor,
        b1: Tensor | None,
        p: Tensor,
        ids: Tensor,
        options: Options,
        main_grads: Sequence[MainGrad | None],
    ) -> Any:
        y, *made = run_forward(x, w1, w2, b1, p, ids, options)
        ctx.save_for_backward(*_inputs_to_save(x, w1, w2, options), p, *made)
        ctx.options, ctx.main_grads, ctx.experts = options, main_grads, w1.shape[0]
        ctx.weight_dtype, ctx.transposed = w1.dtype, (is_transposed(w1), is_transposed(w2))
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        dy = readable_gradient(dy, "fused_moe")
        compiling, plan = torch.compiler.is_compiling(), ctx.options.plan
        saved, seeds = [_widened(tensor) for tensor in ctx.saved_tensors], None
        if not compiling:
            ctx.maybe_clear_saved_tensors()  # unless the graph is retained
        if plan is not None and plan.is_stochastic():
            seeds = draw_seed(dy.device, (2, ctx.experts))

        # A backward pass that does not ask for a weight's gradient must leave its main_grad alone.
        has_main_grads = any(each is not None for each in ctx.main_grads)
        unasked = main_grad.passed_over(ctx) if has_main_grads and not compiling else ()
        targets = []
        for each, transposed in zip(ctx.main_grads, ctx.transposed, strict=True):
            if each is None or (unasked and id(each.owner) in unasked):
                targets.append(Target(ctx.weight_dtype, transposed))
            else:
                tensor, beta = main_grad.target_of(each.owner, each.accumulation, dy)
                targets.append(Target(ctx.weight_dtype, False, tensor, beta != 0))

        gradients = _run_backward(dy, saved, seeds, targets, ctx.options)
        for index, target in enumerate(targets):
            if target.main_grad is not None:
                gradients[1 + index] = main_grad.placeholder_gradient(ctx.main_grads[index].owner)
        return *gradients, None, None, None
