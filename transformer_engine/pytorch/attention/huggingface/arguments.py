"""Refuses the arguments of transformers' attention functions that we would otherwise drop.

A model passes every keyword of its own call down to attention, so most unknown keywords are not
meant for it. A keyword matters if the attention module or the model's eager attention names it.
"""

from __future__ import annotations

import functools
import inspect
import sys
from typing import Any

import torch

from transformer_engine.common.arguments import refuse

# Attention modules name these for other purposes.
_HARMLESS = frozenset(
    ("cache_position", "deterministic", "layer_idx", "output_attentions", "seq_idx", "use_cache")
)


def _strings(constants: tuple[object, ...]) -> set[str]:
    """Returns the strings among a function's constants, which include its calls' keywords."""
    nested = [_strings(x) for x in constants if isinstance(x, tuple)]
    return {x for x in constants if isinstance(x, str)}.union(*nested)


@functools.cache
def _is_only_handed_down(module: Any, name: str) -> bool:
    forward = inspect.unwrap(module.forward)
    if not forward.__code__.co_flags & inspect.CO_VARKEYWORDS:
        return False
    if name in _strings(forward.__code__.co_consts):
        return False
    eager = getattr(sys.modules.get(forward.__module__), "eager_attention_forward", None)
    return eager is None or name not in inspect.signature(eager).parameters


@torch.compiler.assume_constant_result
def _is_harmless(module: type, name: str) -> bool:
    return name in _HARMLESS or _is_only_handed_down(module, name)


def check_arguments(module: torch.nn.Module, arguments: dict[str, Any]) -> None:
    """Raises for an argument that the module means for its attention function."""
    refuse(
        "this attention implementation",
        output_attentions=(bool(arguments.get("output_attentions")), False),
        head_mask=(arguments.get("head_mask"), None),
    )
    for name, value in arguments.items():
        if value is not None and value is not False and not _is_harmless(type(module), name):
            raise NotImplementedError(
                f"{type(module).__name__} gives its attention function {name}, which this one does "
                'not support; load the model with attn_implementation="eager"'
            )
