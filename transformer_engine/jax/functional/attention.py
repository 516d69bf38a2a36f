"""Fused attention with its gradients."""

from __future__ import annotations

from functools import partial
from typing import Any

import jax
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from transformer_engine.jax.backends.interface import Attention
from transformer_engine.jax.kernels import attention_backward, attention_forward

_ARRAYS = Attention._fields.index("scale")  # the fields from here on are static


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _attend(options: tuple[Any, ...], name: str, arrays: tuple[Any, ...]) -> Array:
    return attention_forward(Attention(*arrays, *options))[0]


def _forward(options: tuple[Any, ...], name: str, arrays: tuple[Any, ...]) -> tuple[Array, Any]:
    out, lse = (checkpoint_name(x, name) for x in attention_forward(Attention(*arrays, *options)))
    return out, (arrays, out, lse)


def _backward(options: tuple[Any, ...], name: str, kept: Any, dout: Array) -> tuple[Any]:
    arrays, out, lse = kept
    return ((*attention_backward(Attention(*arrays, *options), out, lse, dout), None),)


_attend.defvjp(_forward, _backward)


def attend(problem: Attention, name: str) -> Array:
    """The output. A remat policy that saves `name` spares the forward pass."""
    out: Array = _attend(problem[_ARRAYS:], name, problem[:_ARRAYS])
    return out
