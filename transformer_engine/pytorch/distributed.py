"""Activation checkpointing with Transformer Engine's signature."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.utils.checkpoint
from torch.utils._pytree import tree_flatten, tree_unflatten

from transformer_engine.common.arguments import refuse

_OPTIONS = ("context_fn", "determinism_check", "debug", "preserve_rng_state", "early_stop")


def _reentrant(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], **options: Any
) -> Any:
    """PyTorch's follows only tensors that are positional arguments and top-level results."""
    count, names, structure = len(args), list(kwargs), None

    def flat(*values: Any) -> tuple[Any, ...]:
        nonlocal structure
        result = function(*values[:count], **dict(zip(names, values[count:], strict=True)))
        leaves, structure = tree_flatten(result)
        return tuple(leaves)

    values = (*args, *kwargs.values())
    leaves = torch.utils.checkpoint.checkpoint(flat, *values, use_reentrant=True, **options)
    assert structure is not None
    return tree_unflatten(leaves, structure)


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
    options = {name: kwargs.pop(name) for name in _OPTIONS if name in kwargs}
    # Without an input that needs a gradient, the reentrant kind would drop those of parameters.
    # The compiler treats both kinds alike.
    if reentrant and not torch.compiler.is_compiling():
        values = (*args, *kwargs.values())
        if any(isinstance(value, torch.Tensor) and value.requires_grad for value in values):
            return _reentrant(function, args, kwargs, **options)
    return torch.utils.checkpoint.checkpoint(
        function, *args, use_reentrant=False, **options, **kwargs
    )
