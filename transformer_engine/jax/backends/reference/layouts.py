"""Converts between a copy's stored bytes and its codes and scales laid out line by line."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array

from transformer_engine.common.spec import (
    GEMM_PADDING,
    CastSpec,
    ceil_div,
    copy_shapes,
    has_swizzled_scales,
    is_stored_across,
    round_up,
)
from transformer_engine.jax.backends.interface import Operand


def fit(matrix: Array, rows: int, cols: int) -> Array:
    """The matrix cut or zero-padded to [rows, cols]."""
    kept = matrix[:rows, :cols]
    return jnp.pad(kept, ((0, rows - kept.shape[0]), (0, cols - kept.shape[1])))


def _swizzle(scales: Array, undo: bool = False) -> Array:
    lines, blocks = scales.shape
    outer, inner = (blocks // 4, 4) if undo else (4, blocks // 4)
    return scales.reshape(lines // 128, outer, 32, inner, 4).swapaxes(1, 3).reshape(lines, blocks)


def store(
    codes: Array, scales: Array, spec: CastSpec, columnwise: bool, rows: int, cols: int
) -> tuple[Array, Array]:
    """The stored form of codes and scales whose lines are padded to whole blocks both ways."""
    data_shape, scale_shape = copy_shapes(spec, rows, cols, columnwise)
    if spec.element == "e2m1":
        codes = codes[:, 0::2] | codes[:, 1::2] << 4
    across = is_stored_across(spec, columnwise)
    data = fit(codes.T if across else codes, *data_shape)
    if len(scale_shape) == 1:
        return data, scales.ravel()
    scales = scales[: cols if columnwise else rows]
    if spec.format == "fp8_block":
        return data, fit(scales[:: spec.block] if spec.square else scales.T, *scale_shape)
    scales = fit(scales.T if across else scales, *scale_shape)
    return data, _swizzle(scales) if has_swizzled_scales(spec) else scales


def load(operand: Operand) -> tuple[Array, Array]:
    """Codes [lines, length padded to 32], and block scales [lines, blocks] or [lines, 1]."""
    spec, codes, scales = operand.spec, operand.data, operand.scale
    lines, length = operand.lines, round_up(operand.length, GEMM_PADDING)
    if is_stored_across(spec, operand.columnwise):
        codes, scales = codes.T, scales.T
    if spec.element == "e2m1":
        codes = jnp.stack((codes & 15, codes >> 4), axis=-1).reshape(len(codes), 2 * codes.shape[1])
    codes = fit(codes, lines, length)
    if spec.block == 0:
        return codes, jnp.ones((lines, 1), jnp.float32)
    if spec.format == "fp8_block":
        scales = scales.repeat(spec.block, axis=0) if spec.square else scales.T
    elif has_swizzled_scales(spec):
        scales = _swizzle(scales, undo=True)
    scales = scales[:, : ceil_div(operand.length, spec.block)]
    return codes, fit(scales, lines, ceil_div(length, spec.block))
