"""The functions of `grouped_pass`, each of which becomes one operator when it is traced."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from transformer_engine.pytorch.linear import grouped_pass
from transformer_engine.pytorch.linear.grouped_pass import MainGrads, Options
from transformer_engine.pytorch.quant import Delayed
from transformer_engine.pytorch.quant.delayed.state import resolve_scale_handle
from transformer_engine.pytorch.quant.grouped import operators
from transformer_engine.pytorch.quant.grouped.delayed import zero_missing_scales
from transformer_engine.pytorch.quant.grouped.stored import Stored
from transformer_engine.pytorch.quant.operators import plan_from_text, plan_to_text
from transformer_engine.pytorch.runtime.operators import define, is_plain, is_traced

# The last arguments of both operators. As for a dense cast, the amaxes are not declared as mutated.
_SETTING = (
    "Tensor? scales, Tensor? amaxes, str? source, "
    "str plan, ScalarType dtype, SymInt out_features, SymInt in_features"
)


def _flatten(delayed: Delayed | None, options: Options) -> tuple[Any, ...]:
    plan, dtype, out_features, in_features = options
    scales = (None,) * 3 if delayed is None else (delayed.scales, delayed.amaxes, delayed.source)
    return *scales, plan_to_text(plan), dtype, out_features, in_features


def _unflatten(flat: Sequence[Any], like: Tensor) -> tuple[Delayed | None, Options]:
    scales, amaxes, source, plan, *rest = flat
    options = Options(plan_from_text(plan), *rest)
    if scales is None or options.plan is None or not is_plain(like):
        return None, options
    delayed = Delayed(scales, amaxes, 0, source)
    if source is None:
        return delayed, options
    return zero_missing_scales(resolve_scale_handle(delayed, options.plan.dy, like.device)), options


def _define_both(name: str, signature: str, run: Callable[..., Any]) -> tuple[Any, Any]:
    """The operator without delayed scales, and with them.

    Resolving a handle to the scales is Python, which a CUDA graph made by the compiler would skip.
    """
    return (
        define(f"{name}{signature}", run, run),
        define(f"{name}_delayed{signature}", run, run, torch.Tag.cudagraph_unsafe),
    )


def _forward_flat(
    x: Tensor,
    counts: Tensor | None,
    splits: list[int],
    w: list[Tensor],
    w_quantized: Stored,
    bias: Tensor | None,
    save_x: bool,
    save_w: bool,
    *setting: Any,
) -> list[Tensor]:
    delayed, options = _unflatten(setting, x)
    given = splits if counts is None else counts
    results = grouped_pass.forward(x, given, w, w_quantized, bias, delayed, save_x, save_w, options)
    return list(operators.with_placeholders(results, x))


def _backward_flat(
    dy: Tensor,
    saved: list[Tensor | None],
    w: list[Tensor],
    seeds: Tensor | None,
    groups: list[int],
    tensors: list[Tensor],
    accumulate: list[bool],
    wants_dx: bool,
    dw_dtype: torch.dtype | None,
    dbias_dtype: torch.dtype | None,
    *setting: Any,
) -> tuple[Tensor, ...]:
    (delayed, options), main_grads = _unflatten(setting, dy), MainGrads(groups, tensors, accumulate)
    gradients = grouped_pass.backward(
        dy, saved, w, seeds, delayed, main_grads, wants_dx, dw_dtype, dbias_dtype, options
    )
    return operators.with_placeholders(gradients, dy)


_FORWARD = _define_both(
    "grouped_linear",
    "(Tensor x, Tensor? counts, SymInt[] splits, Tensor[] w, Tensor?[] w_quantized, Tensor? bias, "
    f"bool save_x, bool save_w, {_SETTING}) -> Tensor[]",
    _forward_flat,
)
_BACKWARD = _define_both(
    "grouped_linear_backward",
    "(Tensor dy, Tensor?[] saved, Tensor[] w, Tensor? seeds, int[] groups, "
    "Tensor(a!)[] main_grads, bool[] accumulate, bool wants_dx, ScalarType? dw_dtype, "
    f"ScalarType? dbias_dtype, {_SETTING}) -> (Tensor, Tensor, Tensor)",
    _backward_flat,
)


def forward(
    x: Tensor,
    counts: Tensor | Sequence[int],
    w: Sequence[Tensor],
    w_quantized: Stored,
    bias: Tensor | None,
    delayed: Delayed | None,
    save_x: bool,
    save_w: bool,
    options: Options,
) -> list[Any]:
    delayed = zero_missing_scales(delayed)
    if not (is_traced(x) or (w and is_traced(w[0]))):
        return grouped_pass.forward(
            x, counts, w, w_quantized, bias, delayed, save_x, save_w, options
        )
    results = _FORWARD[0 if delayed is None else 1](
        x.detach(),
        *((counts, []) if isinstance(counts, Tensor) else (None, counts)),
        operators.detached(w),
        list(w_quantized),
        None if bias is None else bias.detach(),
        save_x,
        save_w,
        *_flatten(delayed, options),
    )
    return operators.without_placeholders(results)


def backward(
    dy: Tensor,
    saved: Sequence[Any],
    w: Sequence[Tensor],
    seeds: Tensor | None,
    delayed: Delayed | None,
    main_grads: MainGrads,
    wants_dx: bool,
    dw_dtype: torch.dtype | None,
    dbias_dtype: torch.dtype | None,
    options: Options,
    defer: Callable[..., None] | None,
) -> list[Tensor | None]:
    """A traced pass takes no `defer`."""
    delayed, wanted = zero_missing_scales(delayed), (wants_dx, dw_dtype, dbias_dtype)
    if not (is_traced(dy) or any(map(is_traced, main_grads.tensors[:1]))):
        return grouped_pass.backward(
            dy, saved, w, seeds, delayed, main_grads, *wanted, options, defer
        )
    tensors = operators.detached(saved), operators.detached(w), seeds
    gradients = _BACKWARD[0 if delayed is None else 1](
        dy, *tensors, *main_grads, *wanted, *_flatten(delayed, options)
    )
    return operators.without_placeholders(gradients)
