"""NVFP4's 16-point random Hadamard transform, summed in the core's order."""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from transformer_engine.common.spec import HADAMARD_SIGNS

_FACTORS = np.array(HADAMARD_SIGNS, np.float32) / 4


def _butterflies(groups: Array) -> Array:
    groups = jnp.where(groups == 0, 0, groups)  # sums start from +0
    for span in (1, 2, 4, 8):
        a, b = jnp.unstack(groups.reshape(-1, 2, span), axis=1)
        groups = jnp.stack((a + b, a - b), axis=1)
    return groups.reshape(-1, 16)


def transform(lines: Array) -> Array:
    """Each group of 16 along the last axis, transformed in FP32 and rounded to BF16."""
    sums = _butterflies(lines.reshape(-1, 16) * _FACTORS)
    return lax.reduce_precision(sums, exponent_bits=8, mantissa_bits=7).reshape(lines.shape)


def inverse(lines: Array) -> Array:
    return (_butterflies(lines) * _FACTORS).reshape(lines.shape)
