"""linear_cross_entropy: its arguments, autograd functions and operators."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from transformer_engine.common.arguments import (
    check_choice,
    check_count,
    check_number,
    refuse,
)
from transformer_engine.common.plan import plan_for
from transformer_engine.common.recipe import DelayedScaling, Recipe
from transformer_engine.pytorch.loss import chunks
from transformer_engine.pytorch.loss.chunks import Head, Kept
from transformer_engine.pytorch.loss.objective import (
    SCHEMA,
    Objective,
    divide_by_count,
    group_name,
    loss_dtype,
    refuse_second_derivative,
    weighted,
)
from transformer_engine.pytorch.module.base import autocast_dtype
from transformer_engine.pytorch.quant import HIGH_PRECISION_DTYPES, with_device_layout
from transformer_engine.pytorch.quant.operators import plan_from_text, plan_to_text
from transformer_engine.pytorch.quantization import get_matmul_precision
from transformer_engine.pytorch.runtime.operators import define, is_traced
from transformer_engine.pytorch.runtime.torch_context import refuse_transforms
from transformer_engine.pytorch.tensor.arguments import check_floats, check_integers, check_tensor

_NAME = "linear_cross_entropy"
_HEAD = "Tensor x, Tensor w, Tensor? bias, str plan"


def _plan_text(recipe: Recipe | None, x: Tensor) -> str:
    """The recipe's casts and precision as an operator takes them; empty for high precision."""
    if recipe is None:
        return ""
    plan = plan_for(recipe)
    if isinstance(recipe, DelayedScaling):
        raise NotImplementedError(
            f"recipe is DelayedScaling, but {_NAME} keeps no scales between calls; use "
            "Float8CurrentScaling"
        )
    refuse(
        _NAME,
        backward_override=(recipe.backward_override, None),
        override_linear_precision=(tuple(recipe.override_linear_precision), (False,) * 3),
    )
    if x.dtype not in HIGH_PRECISION_DTYPES:
        raise TypeError(f"hidden has dtype {x.dtype}; a recipe needs float32, float16 or bfloat16")
    return plan_to_text(with_device_layout(plan.with_precision(get_matmul_precision()), x.device))


def _head(x: Tensor, w: Tensor, bias: Tensor | None, plan: str) -> Head:
    return Head(x, w, bias, plan_from_text(plan))


def _present(tensors: Sequence[Tensor | None]) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor is not None]


def _per_token(x: Tensor, *rows: int) -> Tensor:
    return x.new_empty(*rows, x.shape[0], dtype=loss_dtype(x.dtype))


# The operators' functions take the head's four arguments, their own, and the objective's fields.


def _forward_by_class(*flat: Any) -> list[Tensor]:
    head, (target, in_dw, keep_bytes), objective = _head(*flat[:4]), flat[4:7], Objective(*flat[7:])
    kept = head.empty_kept(in_dw, keep_bytes)
    return [*chunks.forward_by_class(head, target, kept, objective), *kept]


def _forward_by_class_fake(*flat: Any) -> list[Tensor]:
    head, (target, in_dw, keep_bytes) = _head(*flat[:4]), flat[4:7]
    columns = target.new_empty(target.shape, dtype=torch.int64)
    return [_per_token(head.x), _per_token(head.x, 4), columns, *head.empty_kept(in_dw, keep_bytes)]


def _backward_by_class(*flat: Any, into_kept: bool = False) -> list[Tensor]:
    """Returns the needed ones of dx, dw and dbias."""
    head, objective = _head(*flat[:4]), Objective(*flat[10:])
    factors, columns, in_dw, extra, overwritten, needs = flat[4:10]
    x, w, bias = head.x, head.w, head.bias
    dx = dw = dbias = None
    if needs[0]:
        dx = x.new_empty(x.shape, dtype=loss_dtype(x.dtype))
    if needs[1]:
        # `.data` has its own version counter, so a retained graph still opens its saved tensors.
        dw = in_dw.data if into_kept else w.new_empty(w.shape)
    if needs[2] and bias is not None:
        dbias = bias.new_empty(bias.shape)
    kept, gradients = Kept(in_dw, extra), [dx, dw, dbias]
    chunks.backward_by_class(head, factors, columns, kept, overwritten, gradients, objective)
    if dx is not None:
        dx = chunks.narrow_in_place(dx, x.dtype) if into_kept else dx.to(x.dtype)
    return _present([dx, dw, dbias])


def _forward_by_token(*flat: Any) -> tuple[Tensor, Tensor]:
    return chunks.forward_by_token(_head(*flat[:4]), flat[4], Objective(*flat[5:]))


_FORWARD_BY_CLASS = define(
    f"head_loss({_HEAD}, Tensor target, bool in_dw, SymInt keep_bytes, {SCHEMA}) -> Tensor[]",
    _forward_by_class,
    _forward_by_class_fake,
)
_BACKWARD_BY_CLASS = define(
    f"head_loss_backward({_HEAD}, Tensor factors, Tensor columns, Tensor in_dw, Tensor extra, "
    f"bool overwritten, bool[] needs, {SCHEMA}) -> Tensor[]",
    _backward_by_class,
    lambda *flat: [like.new_empty(like.shape) for like in itertools.compress(flat, flat[9])],
)
_FORWARD_BY_TOKEN = define(
    f"head_loss_and_dx({_HEAD}, Tensor target, {SCHEMA}) -> (Tensor, Tensor)",
    _forward_by_token,
    lambda x, *rest: (_per_token(x), x.new_empty(x.shape, dtype=loss_dtype(x.dtype))),
)


class _TokenLosses(torch.autograd.Function):
    """Each token's loss."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, w: Tensor, bias: Any, target: Tensor, settings: Any) -> Any:
        ctx.plan, in_dw, keep_bytes, ctx.objective = settings
        run = _FORWARD_BY_CLASS if is_traced(x) else _forward_by_class
        losses, *saved = run(x, w, bias, ctx.plan, target, in_dw, keep_bytes, *ctx.objective)
        ctx.save_for_backward(x, w, bias, *saved)
        ctx.overwritten = False
        return losses

    @staticmethod
    def backward(ctx: Any, dlosses: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative(_NAME)
        x, w, bias, factors, *saved = ctx.saved_tensors
        columns, in_dw, extra = [tensor.contiguous() for tensor in saved]  # hooks may restride
        needs = list(ctx.needs_input_grad[:3])
        own = weighted(factors, dlosses), columns, in_dw, extra, ctx.overwritten, needs
        flat = x, w, bias, ctx.plan, *own, *ctx.objective
        if is_traced(x):
            found = _BACKWARD_BY_CLASS(*flat)
        else:
            into_kept = in_dw.numel() > 0 and not ctx.overwritten
            ctx.overwritten |= into_kept
            found = _backward_by_class(*flat, into_kept=into_kept)
        gradients = [found[sum(needs[:at])] if needs[at] else None for at in range(3)]
        return *gradients, None, None


class _FrozenHeadLoss(torch.autograd.Function):
    """The sum of the tokens' losses. Backward only scales the dx that forward made."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, w: Tensor, bias: Any, target: Tensor, settings: Any) -> Any:
        plan, objective = settings
        run = _FORWARD_BY_TOKEN if is_traced(x) else _forward_by_token
        losses, dx = run(x, w, bias, plan, target, *objective)
        ctx.save_for_backward(dx)
        ctx.dtype = x.dtype
        return losses.sum()

    @staticmethod
    def backward(ctx: Any, dtotal: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative(_NAME)
        (dx,) = ctx.saved_tensors
        return (dx * dtotal).to(ctx.dtype), None, None, None, None


def _whole(parameter: Any) -> Any:
    """Gathers a DTensor, such as a parameter of FSDP2 outside its module's forward.

    Its gradient becomes the mean over ranks, as FSDP2's own are.
    """
    if not hasattr(parameter, "placements"):
        return parameter
    mean = torch.distributed.tensor.Partial("avg")
    return parameter.full_tensor(grad_placements=[mean] * parameter.device_mesh.ndim)


def _checked_head(
    hidden: Tensor, weight: Tensor, bias: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Returns x as a matrix in the logits' dtype, w and the bias."""
    if check_tensor("hidden", hidden).dim() == 0:
        raise ValueError("hidden is a scalar; expected [..., hidden_size]")
    if hasattr(hidden, "placements"):
        raise TypeError("hidden is a DTensor; pass hidden.to_local() or hidden.full_tensor()")
    hidden = check_floats("hidden", hidden, hidden.shape)
    weight = check_floats("weight", _whole(weight), ("classes", hidden.shape[-1]), hidden.device)
    if weight.shape[0] == 0:
        raise ValueError("weight has no rows; expected one for each class")
    if bias is not None:
        bias = check_floats("bias", _whole(bias), weight.shape[:1], hidden.device)
    dtype = None if hidden.dtype == torch.float64 else autocast_dtype(hidden)
    if dtype is None and hidden.dtype != weight.dtype:
        raise TypeError(
            f"hidden has dtype {hidden.dtype} but weight has {weight.dtype}; convert one of them, "
            f"or call {_NAME} under torch.autocast"
        )
    x = hidden.reshape(hidden.shape[:-1].numel(), hidden.shape[-1])
    return x.to(dtype or x.dtype), weight, bias


def _checked_count(count: Tensor | float, reduction: str, device: torch.device) -> Tensor | float:
    if reduction != "mean":
        raise ValueError(f"num_items_in_batch needs reduction='mean', not {reduction!r}")
    if not isinstance(count, Tensor):
        return check_number("num_items_in_batch", count, 0)
    if count.numel() != 1:
        raise ValueError(f"num_items_in_batch has shape {list(count.shape)}; expected one value")
    count = count.reshape(())
    return count if count.is_cpu else count.to(device)  # a CPU scalar goes with any device


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    num_items_in_batch: Tensor | float | None = None,
    tp_group: Any = None,
    recipe: Recipe | None = None,
    keep_bytes: int = 0,
) -> Tensor:
    """cross_entropy(linear(hidden, weight, bias), target) in FP32, without holding all the logits.

    Args:
        hidden: [..., hidden_size].
        weight, bias: [classes, hidden_size] and [classes].
        target: [...], the class of each token or `ignore_index`. It is not shifted.
        reduction: "mean" over the tokens that are not ignored (0 without any), "sum" or "none".
        logit_scale: multiplies the logits, before the soft cap.
        softcap: the logits become softcap * tanh(logits / softcap).
        z_loss: adds z_loss * logsumexp(logits)^2 to each token's loss.
        num_items_in_batch: what "mean" divides by instead, such as the token count of all the
            microbatches of a step.
        tp_group: the ranks that hold consecutive slices of the classes, of any sizes. All pass the
            same hidden and target, and get the whole loss and the whole gradient of hidden.
        recipe: quantizes the head's GEMMs. Without it they are in high precision, whatever
            `te.autocast` says.
        keep_bytes: extra memory in which forward may keep logits, which backward then need not
            compute again. 0 takes the least memory.
    """
    if not torch.compiler.is_compiling():
        refuse_transforms(_NAME, "use torch.nn.functional.cross_entropy")
    check_choice("reduction", reduction, ("mean", "sum", "none"))
    keep_bytes = check_count("keep_bytes", keep_bytes)
    if softcap is not None and not check_number("softcap", softcap, 0, 1e30) > 0:
        raise ValueError("softcap must be above 0, or None")
    objective = Objective(
        check_count("ignore_index", ignore_index, -(2**63)),
        check_number("label_smoothing", label_smoothing, 0, 1),
        check_number("z_loss", z_loss, 0, 1e30),
        check_number("logit_scale", logit_scale, -1e30, 1e30),
        float(softcap or 0),
        group_name("tp_group", tp_group),
    )
    x, w, bias = _checked_head(hidden, weight, bias)
    check_integers("target", target, hidden.shape[:-1], x.device)
    count = num_items_in_batch
    if count is not None:
        count = _checked_count(count, reduction, x.device)
    inputs, plan = (x, w, bias, target.reshape(-1)), _plan_text(recipe, x)
    needs_dx, needs_dw, needs_dbias = (
        torch.is_grad_enabled() and each is not None and each.requires_grad for each in (x, w, bias)
    )
    is_frozen = not (needs_dw or needs_dbias)

    # FP16 gradients would underflow without the loss scale, which only backward knows.
    if is_frozen and needs_dx and reduction != "none" and x.dtype != torch.float16:
        total: Tensor = _FrozenHeadLoss.apply(*inputs, (plan, objective))
    else:
        in_dw = needs_dw and not torch.compiler.is_compiling()  # which lets no input be overwritten
        keep_bytes = keep_bytes if needs_dx or not is_frozen else 0
        losses: Tensor = _TokenLosses.apply(*inputs, (plan, in_dw, keep_bytes, objective))
        if reduction == "none":
            return losses.view(target.shape)
        total = losses.sum()
    if reduction == "sum":
        return total
    if count is None:
        count = (target.long() != ignore_index).sum()
    return divide_by_count(total, count)
