"""GEMMs of quantized operands."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from transformer_engine.common.spec import NVFP4_RANGE
from transformer_engine.jax.backends.interface import Operand
from transformer_engine.jax.backends.reference.casts import read


def tensor_scale(a: Operand, b: Operand) -> Array | float:
    """Returns the per-tensor factor by which a GEMM of the decoded operands is scaled."""
    if a.spec.block == 0:
        return a.scale * b.scale
    if a.amax is None or b.amax is None:
        return 1.0
    return a.amax * b.amax * (1 / NVFP4_RANGE**2)


def multiply(
    a: Array, b: Array, scale: Array | float, bias: Array | None, dtype: DTypeLike
) -> Array:
    """scale * a b^T + bias, in FP32 and rounded once."""
    out = jnp.matmul(a, b.T, precision=lax.Precision.HIGHEST) * scale
    return (out if bias is None else out + bias.astype(jnp.float32)[None]).astype(dtype)


def gemm(a: Operand, b: Operand, bias: Array | None, dtype: DTypeLike, precision: str) -> Array:
    """Returns a b^T + bias in `dtype`. The operands are decoded exactly at every precision."""
    return multiply(jnp.multiply(*read(a)), jnp.multiply(*read(b)), tensor_scale(a, b), bias, dtype)
