"""Activation checkpointing that recomputes under the autocast of the first pass."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.utils.checkpoint

from transformer_engine.common.arguments import refuse
from transformer_engine.pytorch.state.current import STATE, running_backward

_CHECKPOINT_OPTIONS = ("context_fn", "determinism_check", "debug", "preserve_rng_state")


def checkpoint(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Calls `function`, keeping only its inputs, and runs it again during backward.

    Takes `use_reentrant` (default True) and the options of torch.utils.checkpoint.checkpoint.
    Other keyword arguments go to `function`.
    """
    if not callable(function):
        raise TypeError(f"function must be callable, not {function!r}")
    refuse(
        "checkpoint",
        distribute_saved_activations=(kwargs.pop("distribute_saved_activations", False), False),
        get_rng_state_tracker=(kwargs.pop("get_rng_state_tracker", None), None),
        tp_group=(kwargs.pop("tp_group", None), None),
    )
    reentrant = kwargs.pop("use_reentrant", True)
    options = {name: kwargs.pop(name) for name in _CHECKPOINT_OPTIONS if name in kwargs}
    if torch.compiler.is_compiling():
        # The compiler recomputes from the traced graph, in which the plan is fixed.
        return torch.utils.checkpoint.checkpoint(
            function, *args, use_reentrant=False, **options, **kwargs
        )
    if not torch.is_grad_enabled():
        return function(*args, **kwargs)

    setting, precision = STATE.setting, STATE.precision
    count, names = len(args), list(kwargs)

    def run(_anchor: torch.Tensor, *values: Any) -> Any:
        outer = STATE.setting, STATE.precision
        STATE.change(setting._replace(entered_in=running_backward()), precision)
        try:
            return function(*values[:count], **dict(zip(names, values[count:], strict=True)))
        finally:
            STATE.change(*outer)

    # A reentrant checkpoint follows only positional tensors, and skips its backward, parameters'
    # gradients included, unless one of them needs a gradient.
    anchor = torch.empty(0, device="cpu", requires_grad=True)
    return torch.utils.checkpoint.checkpoint(
        run, anchor, *args, *kwargs.values(), use_reentrant=reentrant, **options
    )
