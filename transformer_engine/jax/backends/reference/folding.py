"""The block scales of folded MXFP8, which docs/numerics.md defines."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array

from transformer_engine.common.spec import ANCHOR_GAP, ANCHOR_QUANTILE, FOLDED_RANGE, STRAY_QUANTILE

_ABOVE_ALL = 1000  # sorts zero blocks last


def fold_scales(codes: Array) -> Array:
    """Raises the E8M0 codes [lines, blocks], in int32, to their line's. Outliers keep their own."""
    ordered = jnp.sort(jnp.where(codes == 0, _ABOVE_ALL, codes), axis=1)
    count = (codes > 0).sum(1, keepdims=True)
    before_gap = jnp.diff(ordered, axis=1, append=ordered[:, -1:]) >= ANCHOR_GAP
    first = jnp.where(before_gap, count // STRAY_QUANTILE, count // ANCHOR_QUANTILE)
    can_anchor = jnp.arange(codes.shape[1])[None] >= first
    anchor = ordered.min(1, keepdims=True, where=can_anchor, initial=_ABOVE_ALL)
    line = codes.max(1, keepdims=True, where=codes <= anchor + FOLDED_RANGE, initial=1)
    return jnp.maximum(codes, jnp.minimum(line, 253))
