"""The head and the loss of a language model as one `linear_cross_entropy`.

In a call with labels the head returns deferred logits, which the model's loss function takes apart
again. They are computed only if the caller reads `outputs.logits`.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, functional
from torch.optim.optimizer import register_optimizer_step_pre_hook

from transformer_engine.pytorch.linear.function import WeightArgs, linear
from transformer_engine.pytorch.loss.linear import linear_cross_entropy
from transformer_engine.pytorch.models.fusion import blocks, dataflow, deferred, probes
from transformer_engine.pytorch.models.fusion.blocks import NotFused
from transformer_engine.pytorch.models.fusion.deferred import Deferred, Source, Step, aten
from transformer_engine.pytorch.module import converted
from transformer_engine.pytorch.module.base import autocast_dtype
from transformer_engine.pytorch.quant import HIGH_PRECISION_DTYPES
from transformer_engine.pytorch.runtime import torch_context
from transformer_engine.pytorch.runtime.operators import is_plain
from transformer_engine.pytorch.runtime.state import STATE

# Of logits, which backward then need not compute again.
_KEEP_BYTES = 2**29


def _has_fsdp_hooks(head: Module) -> bool:
    """Whether FSDP2 gathers the head around its own call, and no other hook is set."""
    hooks = len(head._forward_pre_hooks), len(head._forward_hooks)
    others = head._backward_hooks or head._backward_pre_hooks
    return hasattr(head, "_get_fsdp_state") and hooks == (1, 1) and not others


class _Logits(Source):
    """They must be those of their forward pass, even if they are first read after an update.

    So they take a copy of the head's parameters before anything may change those. That is put off
    where it can be, since most callers have dropped the logits by then.
    """

    def __init__(self, head: Any, hidden: Tensor, dtype: torch.dtype) -> None:
        self.hidden, self.weight, self.bias, self.dtype = hidden, head.weight, head.bias, dtype
        super().__init__("the logits", (hidden, self.weight, self.bias))
        self.plan = head.current_plan() if converted.is_converted(head) else None
        self.recipe = None if self.plan is None else STATE.scope.setting.recipe
        self.is_gathered = _has_fsdp_hooks(head)
        is_trained = any(p.requires_grad for p in head.parameters())
        # FSDP frees what it has gathered, and without gradients no backward pass gives notice.
        if hasattr(head, "_is_fsdp_managed_module") or (is_trained and not self.grad_enabled):
            self.copy_parameters()
        elif is_trained:
            _watch_optimizers()
            _without_copy.add(self)

    def copy_parameters(self) -> None:
        self.check_unchanged()
        self.weight, self.bias = (p if p is None else p.clone() for p in (self.weight, self.bias))
        self.watch((self.hidden,))

    def compute(self) -> Tensor:
        x, w = self.hidden.to(self.dtype), self.weight.to(self.dtype)
        bias = None if self.bias is None else self.bias.to(self.dtype)
        with torch.autocast(x.device.type, enabled=False):
            return linear(x, [WeightArgs(w, bias)], self.plan, self.dtype)


_without_copy: weakref.WeakSet[_Logits] = weakref.WeakSet()


def _before_update(*_: object) -> None:
    """Runs before a fused loss's backward pass, and before every optimizer's step."""
    while not torch.compiler.is_compiling() and _without_copy:
        # Another thread may have emptied the set. Logits that are stale raise when they are read.
        with torch.no_grad(), contextlib.suppress(KeyError, deferred.StaleInput):
            _without_copy.pop().copy_parameters()


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_update)


class _DeferLogits(torch.autograd.Function):
    """Its backward has work only if the caller has used the logits in a loss of its own."""

    @staticmethod
    def forward(ctx: Any, source: _Logits, x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, w)
        ctx.set_materialize_grads(False)
        return Deferred.of(source, (*x.shape[:-1], len(w)), source.dtype, x.device)

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None) -> tuple[Tensor | None, ...]:
        if dy is None:
            return None, None, None, None
        (x, w), (_, needs_x, needs_w, needs_bias) = ctx.saved_tensors, ctx.needs_input_grad
        rows = dy.reshape(-1, len(w))
        dx = dy @ w.to(dy.dtype) if needs_x else None
        dw = rows.T @ x.reshape(len(rows), -1).to(dy.dtype) if needs_w else None
        return None, dx, dw, rows.sum(0) if needs_bias else None


class _ThroughLogits(torch.autograd.Function):
    """Makes the loss's backward pass visit the logits, on which FSDP2 has set its hook."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, logits: Tensor) -> Tensor:
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, dloss: Tensor) -> tuple[Tensor, None]:
        return dloss, None


def _scale_and_cap(steps: Sequence[Step]) -> tuple[float, float | None] | None:
    """Writes the steps as scale * z, or as cap * tanh(scale * z / cap). None otherwise."""
    factors = [1.0]  # before, between and after the tanhs
    for operator, args, _ in steps:
        if operator is aten.tanh.default:
            factors.append(1.0)
        elif operator is aten.transpose.int or (args and not 0 < args[0] < 1e30):
            return None
        elif args:
            factors[-1] *= 1 / args[0] if operator.overloadpacket is aten.div else args[0]
    if len(factors) == 2:
        return factors[0] * factors[1], factors[1]
    return (factors[0], None) if len(factors) == 1 else None


def _fused_loss(
    logits: Any,
    labels: Any,
    vocab_size: int,
    num_items_in_batch: Any = None,
    ignore_index: int = -100,
    shift_labels: Any = None,
    **others: Any,
) -> Tensor | None:
    """Takes the arguments of transformers' causal loss. None if that must run instead."""
    source, steps = deferred.pending(logits)
    if not isinstance(source, _Logits) or (transform := _scale_and_cap(steps)) is None:
        return None
    hidden, target = source.hidden, shift_labels
    if target is None:
        target = functional.pad(labels[..., 1:], (0, 1), value=ignore_index)
    fits = logits.shape[-1] == vocab_size and target.numel() * vocab_size == logits.numel()
    if not fits or (autocast_dtype(hidden) or hidden.dtype) != source.dtype:
        return None
    loss = linear_cross_entropy(
        hidden,
        source.weight,
        target.to(hidden.device).reshape(hidden.shape[:-1]),
        source.bias,
        ignore_index=ignore_index,
        logit_scale=transform[0],
        softcap=transform[1],
        num_items_in_batch=num_items_in_batch,
        recipe=source.recipe,
        keep_bytes=_KEEP_BYTES,
    )
    if loss.requires_grad:
        loss.register_hook(_before_update)
        logits.bypassed_by = "outputs.loss"
    return _ThroughLogits.apply(loss, logits) if source.is_gathered else loss


def _defer(head: Any, hidden: Tensor) -> Tensor | None:
    weight, dtype = head.weight, autocast_dtype(hidden) or hidden.dtype
    if not (is_plain(hidden) and is_plain(weight)) or hidden.shape[-1:] != weight.shape[1:]:
        return None
    if hidden.device != weight.device or weight.dtype not in HIGH_PRECISION_DTYPES:
        return None
    if autocast_dtype(hidden) is None and hidden.dtype != weight.dtype:
        return None
    # A graph's replay would not renew logits that have been computed outside it.
    if torch_context.is_capturing(hidden.device) or torch_context.is_transforming():
        return None
    if converted.is_converted(head):
        plan, has_scales = head.current_plan(), STATE.scope.setting.scale_update is not None
        if STATE.scope.setting.custom is not None:
            return None
        if has_scales or head._observers or (plan is not None and None in plan.gemms()):
            return None
    logits: Tensor = _DeferLogits.apply(_Logits(head, hidden, dtype), hidden, weight, head.bias)
    return logits


@functools.cache
def _is_causal_loss(function: Callable[..., Any]) -> bool:
    """Whether a function of transformers is the loss that `_fused_loss` computes."""
    names = [list(inspect.signature(each).parameters)[:-1] for each in (function, _fused_loss)]
    if not function.__module__.startswith("transformers.") or names[0] != names[1]:
        return False
    with probes.probing():
        head, hidden = torch.nn.Linear(8, 11, dtype=torch.float32), probes.random(2, 6, 8)
        labels = torch.tensor([[3, 1, -100, 10, 0, 7], [2, 2, 5, 9, -100, -100]])
        counted: dict[str, Any] = {"num_items_in_batch": torch.tensor(5), "shift_labels": labels}
        for options in ({}, counted):
            got = _fused_loss(_defer(head, hidden), labels, 11, **options)
            expected = probes.outcome(
                functools.partial(function, head.forward(hidden), labels, 11, **options)
            )
            if got is None or not probes.agrees(got, expected, (hidden, *head.parameters())):
                return False
    return True


def _why_not(model: Any) -> str | None:
    head = model.get_output_embeddings()
    if type(head).forward is not torch.nn.Linear.forward and not converted.is_converted(head):
        return f"its head is a {type(head).__name__}"
    if "forward" in vars(head):
        return "its head's forward was replaced"
    function = model.loss_function
    if "_loss_function" in vars(model) or not inspect.isfunction(function):
        return "it was given a loss function"
    return None if _is_causal_loss(function) else "its loss is not the usual causal one"


def has_head(model: Any) -> bool:
    is_language_model = "labels" in inspect.signature(model.forward).parameters
    return is_language_model and isinstance(model.get_output_embeddings(), Module)


def recognize(model: Any) -> None:
    if "loss_function" not in dataflow.names_in_forward(blocks.original_class(model)):
        raise NotFused("it computes its loss itself")
    if reason := _why_not(model):
        raise NotFused(reason)


@contextlib.contextmanager
def fused_with_loss(model: Any) -> Iterator[None]:
    """Replaces the head's forward and the model's loss function during one call of the model."""
    head = model.get_output_embeddings()
    if _why_not(model) or (blocks.has_hooks(head) and not _has_fsdp_hooks(head)):
        yield
        return
    own_forward, own_loss, thread = head.forward, model.loss_function, threading.get_ident()

    def forward(*args: Any, **kwargs: Any) -> Any:
        hidden = blocks.only_input(args, kwargs) if threading.get_ident() == thread else None
        logits = None if hidden is None else _defer(head, hidden)
        return own_forward(*args, **kwargs) if logits is None else logits

    def loss_function(*args: Any, **kwargs: Any) -> Any:
        loss = _fused_loss(*args, **kwargs)
        return own_loss(*args, **kwargs) if loss is None else loss

    vars(head)["forward"], vars(model)["_loss_function"] = forward, loss_function
    try:
        yield
    finally:
        vars(head).pop("forward", None)
        vars(model).pop("_loss_function", None)
