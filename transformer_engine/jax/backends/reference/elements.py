"""E4M3, E5M2, E2M1 and E8M0 codes, one to a byte, from and to FP32."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array

from transformer_engine.common.spec import LARGEST

# Mantissa bits, exponent bias and sign bit. NaN takes the code below the sign bit.
_FIELDS = {"e4m3": (3, 7, 0x80), "e5m2": (2, 15, 0x80), "e2m1": (1, 1, 0x8)}
_FP8_DTYPES = {"e4m3": jnp.float8_e4m3fn, "e5m2": jnp.float8_e5m2}


def encode(x: Array, element: str, random_bytes: Array | None = None) -> Array:
    """Encodes x, rounding to nearest with ties to even, and saturating.

    With random bytes it rounds up when a byte and the distance from the code below reach a step.
    """
    mantissa, bias, sign = _FIELDS[element]
    magnitude = jnp.minimum(jnp.abs(x), LARGEST[element])
    exponent = jnp.maximum(magnitude.view(jnp.int32) >> 23, 128 - bias)  # as FP32 biases it
    steps = magnitude * power_of_two(254 + mantissa - exponent)
    if random_bytes is None:
        rounded = jnp.round(steps).astype(jnp.int32)
    else:
        rounded = ((steps * 256).astype(jnp.int32) + random_bytes) >> 8
    code = ((exponent - (128 - bias)) << mantissa) + rounded + sign * jnp.signbit(x)
    return jnp.where(jnp.isnan(x), sign - 1, code).astype(jnp.uint8)


def power_of_two(biased: Array) -> Array:
    """2^(biased - 127), or 0 for 0."""
    return (biased.astype(jnp.int32) << 23).view(jnp.float32)


def decode(code: Array, element: str) -> Array:
    if element == "e8m0":
        return jnp.where(code == 255, jnp.nan, power_of_two(code))
    if element == "e2m1":  # E4M3 with these exponent and mantissa bits is smaller by 2^6
        return decode((code & 8) << 4 | (code & 7) << 2, "e4m3") * 64
    return code.view(_FP8_DTYPES[element]).astype(jnp.float32)


def exponent_above(x: Array) -> Array:
    """The E8M0 code of the smallest power of two that is not below the magnitude x."""
    bits = x.view(jnp.int32)
    return jnp.where(bits <= 1 << 22, 0, jnp.minimum((bits + 0x7FFFFF) >> 23, 254))
