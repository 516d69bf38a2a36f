"""Refuses optimizers that update a quantized weight in place.

Each such write casts the weight again, which rounds away any update smaller than one step of its
format. That is nearly every update, and the loss would show only as a model that does not learn.
"""

from __future__ import annotations

import functools

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from transformer_engine.pytorch.tensor.values import IN_PLACE_MATH, StandIn


def _refusal(optimizer: Optimizer) -> NotImplementedError:
    return NotImplementedError(
        f"{type(optimizer).__name__} does not support a quantized tensor in params, whose format "
        "would round its updates away. Use te.optimizers.FusedAdam, which keeps an FP32 master; "
        "or optimize masters of your own and call cast_master_weights_to_fp8; or build the model "
        "without quantized_model_init"
    )


def _before_step(optimizer: Optimizer, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
    """PyTorch's own optimizers have no masters, so they are stopped before they change anything."""
    if torch.compiler.is_compiling():
        is_pytorchs = isinstance(optimizer, (torch.optim.Adam, torch.optim.SGD))
    else:
        IN_PLACE_MATH.seen = False
        is_pytorchs = type(optimizer).step.__module__.startswith("torch.optim.")
    if not is_pytorchs:
        return
    has_closure = any(map(callable, (*args, *kwargs.values())))  # gradients are yet to come
    for group in optimizer.param_groups:
        for param in (each for each in group["params"] if isinstance(each, StandIn)):
            if param.grad is not None or (has_closure and param.requires_grad):
                raise _refusal(optimizer)


def _after_step(optimizer: Optimizer, *_: object) -> None:
    """Any other optimizer may keep masters, so only its step shows whether it does."""
    if not torch.compiler.is_compiling() and IN_PLACE_MATH.seen:
        raise _refusal(optimizer)


@functools.cache
def install() -> None:
    """Hooks every optimizer's step. The first quantized tensor that is made calls this."""
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)
