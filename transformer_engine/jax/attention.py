"""dot_product_attention, fused unless an option needs all the scores."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from transformer_engine.common.arguments import (
    check_callable,
    check_count,
    check_number,
    env_choice,
)
from transformer_engine.common.attention import MOST_ROWS, check_qkv_shapes, mask_type_of
from transformer_engine.jax.array_arguments import check_array, check_floats
from transformer_engine.jax.backends.interface import HALF_DTYPES, Attention, Band
from transformer_engine.jax.backends.reference import attention as reference
from transformer_engine.jax.functional.attention import attend
from transformer_engine.jax.functional.first_use import check_attention
from transformer_engine.jax.sequences import SequenceDescriptor
from transformer_engine.jax.sharding import partitioned

__all__ = ["SequenceDescriptor", "dot_product_attention"]


def _band(mask_type: str, window: Any) -> Band:
    kind, window = mask_type_of("attn_mask_type", mask_type), (-1, -1) if window is None else window
    if not isinstance(window, tuple | list) or len(window) != 2:
        raise TypeError(f"window_size must be a pair (left, right), not {window!r}")
    left, right = (min(check_count("window_size", side, -1), MOST_ROWS) for side in window)
    return Band(left, 0, kind.bottom_right) if kind.causal else Band(left, right, True)


def _broadcastable(name: str, x: Array, shape: tuple[int, ...]) -> Array:
    sizes = (1,) * (len(shape) - x.ndim) + x.shape
    if len(sizes) != len(shape) or any(n not in (1, m) for n, m in zip(sizes, shape, strict=True)):
        raise ValueError(f"{name} has the shape {x.shape}, which does not broadcast to {shape}")
    return x.reshape(sizes)


def _lengths_under(hidden: Array, batch: int, queries: int, keys: int) -> SequenceDescriptor:
    """Returns the lengths up to the last query and key that a padding mask leaves visible."""
    of_queries, of_keys = ~hidden.all((1, 3)), ~hidden.all((1, 2))
    if hidden.shape[2] == 1 and queries == keys:  # in self-attention it masks the queries too
        of_queries = of_keys
    ends = [
        jnp.where(real, jnp.arange(1, count + 1)[None], 0).max(1, initial=0)
        for real, count in ((of_queries, queries), (of_keys, keys))
    ]
    return SequenceDescriptor.from_seqlens([jnp.broadcast_to(end, (batch,)) for end in ends])


def _fused_if_redundant(problem: Attention, extras: reference.Extras, name: str) -> Array:
    """Models often pass a causal mask array along with the causal type, where it hides nothing."""
    assert extras.hidden is not None
    check_attention(problem)

    # Recomputed, because both branches would otherwise keep room for the scores until backward.
    @jax.checkpoint
    def masked() -> Array:
        return reference.forward(problem, extras)[0]

    hides = reference.hides_any(problem, extras.hidden)
    out: Array = jax.lax.cond(hides, masked, lambda: attend(problem, name))
    return out


def dot_product_attention(
    query: Array,
    key: Array,
    value: Array,
    mask: SequenceDescriptor | Array | None = None,
    bias: Array | None = None,
    *,
    attn_mask_type: str = "causal",
    window_size: tuple[int, int] | None = None,
    scale_factor: float | None = None,
    max_segments_per_seq: int = 1,
    softmax_offset: Array | None = None,
    dropout: Callable[[Array], Array] | None = None,
    checkpoint_name: str = "context",
) -> Array:
    """softmax(scale q k^T + bias) v, on arrays [batch, length, heads, width].

    Adjacent query heads share a key head. A query that sees no key gives 0. In FP16 and BF16 the
    core runs it in linear memory, unless there is a mask array, a bias, an offset or dropout.

    Args:
        mask: a SequenceDescriptor, or an array whose true entries hide their scores. An array
            applies on top of the mask type.
        bias: like a mask array, it broadcasts to [batch, heads, queries, keys].
        window_size: the keys seen to the left and right of a query's own; -1 is all. Without a
            causal mask, the last query stands at the last key.
        scale_factor: 1 / sqrt(width) if None.
        max_segments_per_seq: with segment ids, 1 allows any number of runs in a row. A larger
            value is a promise that spares a loop on the GPU; runs beyond it give NaN.
        softmax_offset: [heads]; its exponential is added to each softmax's denominator.
        dropout: is applied to the probabilities.
        checkpoint_name: names what the fused pass keeps for the gradients, for a remat policy.
    """
    q, k, v = check_floats("query", query), check_floats("key", key), check_floats("value", value)
    if not q.dtype == k.dtype == v.dtype:
        raise TypeError(f"query, key and value have dtypes {q.dtype}, {k.dtype} and {v.dtype}")
    check_qkv_shapes(q.shape, k.shape, v.shape, False)
    scores = batch, heads, queries, keys = len(q), q.shape[2], q.shape[1], k.shape[1]
    scale = q.shape[3] ** -0.5 if scale_factor is None else scale_factor
    if not math.isfinite(scale := check_number("scale_factor", scale)):
        raise ValueError(f"scale_factor must be finite, not {scale}")
    kind, band = mask_type_of("attn_mask_type", attn_mask_type), _band(attn_mask_type, window_size)
    deterministic = env_choice("NVTE_ALLOW_NONDETERMINISTIC_ALGO", ("0", "1"), "1") == "0"

    descriptor, hidden = SequenceDescriptor(), None
    if isinstance(mask, SequenceDescriptor):
        descriptor = mask
    elif mask is not None:
        hidden = _broadcastable("mask", check_array("mask", mask), scores) != 0
        if kind.padding and kind.bottom_right:
            descriptor = _lengths_under(hidden, batch, queries, keys)
    check_callable("dropout", dropout)
    if bias is not None:
        bias = _broadcastable("bias", check_floats("bias", bias), scores)
    if softmax_offset is not None:
        offset = check_floats("softmax_offset", softmax_offset).ravel()
        softmax_offset = _broadcastable("softmax_offset", offset, (heads,))

    def compute(
        q: Array, k: Array, v: Array, descriptor: SequenceDescriptor, extras: reference.Extras
    ) -> Array:
        sequences, unserved = descriptor.locate(batch, (queries, keys), max_segments_per_seq)
        problem = Attention(q, k, v, sequences, scale, band, deterministic)
        extras = extras._replace(dropout=dropout)
        fusable = q.dtype in HALF_DTYPES and q.size and k.size
        if fusable and all(x is None for x in extras):
            check_attention(problem)
            out = attend(problem, checkpoint_name)
        elif (
            fusable
            and not (kind.padding or kind.arbitrary)
            and all(x is None for x in extras._replace(hidden=None))
        ):
            out = _fused_if_redundant(problem, extras, checkpoint_name)
        else:
            out = reference.forward(problem, extras)[0]
        if unserved is None:
            return out
        # Multiplying by NaN, unlike selecting it, makes the gradients NaN too.
        return out * jnp.where(unserved, jnp.nan, 1).astype(out.dtype)[..., None, None]

    extras = reference.Extras(bias, hidden, softmax_offset)
    out: Array = partitioned(compute, q, k, v, descriptor, extras, like=[(q, range(3))])
    return out
