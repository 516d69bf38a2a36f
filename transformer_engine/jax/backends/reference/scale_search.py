"""Searches five E4M3 scales for the one with the least squared error in a block of NVFP4."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from transformer_engine.common.spec import LARGEST_SCALE_CODE, SEARCH_OFFSETS, CastSpec
from transformer_engine.jax.backends.reference import elements


def stored_amax(amax: Array, spec: CastSpec, dtype: DTypeLike) -> Array:
    """A search rounds an FP32 amax up to its range times 2^n, if the input's dtype holds that."""
    if not spec.searched:
        return amax
    exponent = (amax.view(jnp.int32) + (0x7FFFFF - spec.range_mantissa)) & 0x7F800000
    rounded = (exponent | spec.range_mantissa).view(jnp.float32)
    fits = (amax > 0) & (amax < rounded) & (rounded <= float(jnp.finfo(dtype).max))
    return jnp.where(fits, rounded, amax)


def scale_codes_above(magnitudes: Array) -> Array:
    """The code of the smallest scale above each magnitude, or that of the largest scale."""
    nearest = elements.encode(magnitudes, "e4m3")
    above = nearest + (elements.decode(nearest, "e4m3") <= magnitudes).astype(nearest.dtype)
    return jnp.minimum(above, LARGEST_SCALE_CODE)


def _to_f16(sums: Array) -> Array:
    return lax.reduce_precision(sums, exponent_bits=5, mantissa_bits=10)


def _squared_errors(magnitudes: Array, scales: Array) -> Array:
    """Adds in FP16: the squares of elements 0-3 and 8-11 in order, the others, and the two sums."""
    rounded = elements.decode(elements.encode(magnitudes / scales, "e2m1"), "e2m1")
    squares = jnp.square(magnitudes - rounded * scales)
    sums = jnp.zeros_like(squares[..., :2])
    for index in (0, 1, 2, 3, 8, 9, 10, 11):
        sums = _to_f16(sums + squares[..., index : index + 5 : 4])
    return _to_f16(sums.sum(-1))


def encode(lines: Array, block_amax: Array, amax: Array, global_scale: Array) -> list[Array]:
    """Returns the codes of the elements and of the scales. Of equal errors the first counts.

    If the amax is not finite, all codes are zero.
    """
    amax, global_scale = jnp.atleast_2d(amax, global_scale)
    first = scale_codes_above(lax.optimization_barrier(block_amax * global_scale) * (1 / 7))
    first = first[..., None]
    per_binade = elements.power_of_two(254 - (elements.decode(first, "e4m3").view(jnp.int32) >> 23))

    # Each magnitude moves to the middle of its cell, on a grid of 1/32 of the first scale's binade.
    # That changes no rounding, and makes the errors exact in FP16.
    blocks = lines.reshape(*block_amax.shape, 16)
    factor = jnp.minimum(global_scale[..., None] * (per_binade / 16), jnp.finfo(jnp.float32).max)
    cells = jnp.floor(jnp.minimum(jnp.nan_to_num(jnp.abs(blocks) * factor), 1) * 512)
    magnitudes = (cells + 0.5) / 32

    candidates = jnp.minimum(first + jnp.uint8([[SEARCH_OFFSETS]]), LARGEST_SCALE_CODE)
    scales = elements.decode(candidates, "e4m3") * per_binade
    best = _squared_errors(magnitudes[:, :, None], scales[..., None]).argmin(-1, keepdims=True)

    is_used = (block_amax > 0) & jnp.isfinite(amax)
    codes = elements.encode(magnitudes / jnp.take_along_axis(scales, best, -1), "e2m1")
    codes = jnp.where((codes > 0) & jnp.signbit(blocks), codes + 8, codes)  # a zero takes no sign
    return [
        jnp.where(is_used[..., None], codes, 0).reshape(lines.shape),
        jnp.where(is_used, jnp.take_along_axis(candidates, best, -1)[..., 0], 0),
    ]
