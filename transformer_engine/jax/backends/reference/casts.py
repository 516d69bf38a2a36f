"""The casts. Each multiplication and division is one FP32 operation, in the order written."""

from __future__ import annotations

import functools
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from transformer_engine.common.spec import (
    GEMM_PADDING,
    LARGEST,
    LARGEST_EXPONENT,
    NVFP4_RANGE,
    CastSpec,
    round_up,
    stored_extents,
)
from transformer_engine.jax.backends.interface import Operand, Share
from transformer_engine.jax.backends.reference import (
    elements,
    hadamard,
    layouts,
    rotation,
    scale_search,
)
from transformer_engine.jax.backends.reference.folding import fold_scales
from transformer_engine.jax.backends.reference.philox import rounding_bytes

_FLOAT_MAX = np.finfo(np.float32).max
_ShareOfCopy = Callable[[Array], Array]


def _divide(numerator: float | Array, denominator: Array) -> Array:
    # XLA would merge this with the arithmetic around it, which rounds differently.
    quotient: Array = lax.optimization_barrier(numerator / lax.optimization_barrier(denominator))
    return quotient


def _magnitudes(values: Array) -> Array:
    return jnp.where(jnp.isnan(values), 0, jnp.abs(values))


def _of_whole(share: Share | None, columnwise: bool, maxima: Array) -> Array:
    return maxima if share is None else share(maxima, columnwise)


def _largest(magnitudes: Array, share: _ShareOfCopy, axis: int | None = None) -> Array:
    """Returns the amax as [1], or each line's as [lines, 1]. Comparing bits keeps a NaN."""
    return share(magnitudes.view(jnp.int32).max(axis, initial=0)[..., None].view(jnp.float32))


def _block_amax(lines: Array, spec: CastSpec) -> Array:
    count, blocks = len(lines), lines.shape[1] // spec.block
    amax = _magnitudes(lines).reshape(count, blocks, spec.block).max(-1)
    if not spec.square:
        return amax
    return amax.reshape(count // spec.block, spec.block, blocks).max(1).repeat(spec.block, axis=0)


def _spread(scales: Array, spec: CastSpec) -> Array:
    """Block scales, repeated for each element."""
    if spec.block == 0:
        return scales
    return scales.repeat(spec.block, axis=1)


def _mxfp8(lines: Array, spec: CastSpec) -> list[Array]:
    amax = _block_amax(lines, spec)
    if spec.floor:
        exponent = jnp.maximum((amax.view(jnp.int32) >> 23) - LARGEST_EXPONENT[spec.element], 0)
        exponent = jnp.where(jnp.isinf(amax), 254, exponent)
    else:
        exponent = elements.exponent_above(amax * (1 / LARGEST[spec.element]))
    infinite = exponent == 254
    stored = jnp.where(infinite & spec.keep_nonfinite, 255, exponent)
    if spec.layout == "folded":
        stored = fold_scales(stored)
        exponent = jnp.minimum(stored, 254)
    # In two steps, since 2^-127 is subnormal.
    scaled = lines * _spread(elements.power_of_two(254 - exponent + infinite), spec)
    codes = elements.encode(jnp.where(_spread(infinite, spec), scaled / 2, scaled), spec.element)
    return [codes, stored.astype(jnp.uint8)]


def _nvfp4_scaled(
    lines: Array, wanted: Array, global_scale: Array, spec: CastSpec
) -> tuple[Array, Array]:
    """Rounds the wanted block scales. Returns the lines divided by them, and their codes."""
    scales = elements.encode(wanted, "e4m3")
    step = elements.decode(scales, "e4m3") * _divide(1, global_scale)
    return lines * _spread(jnp.minimum(_divide(1, step), _FLOAT_MAX), spec), scales


def _block_errors(lines: Array, scaled: Array, scales: Array, amax: Array, spec: CastSpec) -> Array:
    """Each block's absolute or squared error. The order of the additions is part of the format."""
    values = elements.decode(elements.encode(scaled, "e2m1"), "e2m1")
    values = lax.optimization_barrier(values * _spread(elements.decode(scales, "e4m3"), spec))
    errors = _divide(values * amax, jnp.full_like(values, spec.nvfp4_range)) - lines
    # The magnitude of a square keeps XLA from fusing the product into the sum.
    errors = jnp.abs(errors * errors if spec.four_over_six == "MSE" else errors)
    count, blocks = scales.shape
    errors = lax.optimization_barrier(errors).reshape(count, blocks, spec.block)
    totals: Array = functools.reduce(jnp.add, jnp.unstack(errors, axis=2))
    if not spec.square:
        return totals
    totals = totals.reshape(count // spec.block, spec.block, blocks)
    while totals.shape[1] > 1:
        totals = jnp.add(*jnp.split(totals, 2, axis=1))
    return totals[:, 0].repeat(spec.block, axis=0)


def _nvfp4_rotated(lines: Array, columnwise: bool, seed: Array, share: _ShareOfCopy) -> list[Array]:
    amax = _largest(jnp.abs(rotation.bounds(lines)), share)
    usable = (amax > 0) & jnp.isfinite(amax)
    global_scale = jnp.minimum(_divide(NVFP4_RANGE, amax), _FLOAT_MAX)
    encoded = rotation.encode(lines, global_scale[0], columnwise, seed)
    return [*(jnp.where(usable[0], codes, 0) for codes in encoded), amax]


def _nvfp4(
    lines: Array,
    spec: CastSpec,
    dtype: DTypeLike,
    columnwise: bool,
    seed: Array | None,
    share: _ShareOfCopy,
) -> list[Array]:
    if spec.rotated:
        assert seed is not None
        return _nvfp4_rotated(lines, columnwise, seed, share)
    if columnwise and spec.hadamard:
        lines = hadamard.transform(lines)
    magnitudes = jnp.abs(lines) if spec.keep_nonfinite else _magnitudes(lines)
    amax = _largest(magnitudes, share, 1 if spec.row_scaled else None)
    amax = scale_search.stored_amax(amax, spec, dtype)
    usable = (amax > 0) & jnp.isfinite(amax)
    global_scale = jnp.where(usable, jnp.minimum(_divide(spec.encoding_range, amax), _FLOAT_MAX), 1)

    block_amax = _block_amax(lines, spec)
    if spec.searched:
        return [*scale_search.encode(lines, block_amax, amax, global_scale), amax]
    if spec.four_over_six:
        to_six = _divide(block_amax, jnp.full_like(block_amax, 6)) * global_scale
        to_six = lax.optimization_barrier(to_six)
        six, four = (_nvfp4_scaled(lines, to, global_scale, spec) for to in (to_six, to_six * 1.5))
        is_four = _block_errors(lines, *four, amax, spec) < _block_errors(lines, *six, amax, spec)
        scaled = jnp.where(_spread(is_four, spec), four[0], six[0])
        scales = jnp.where(is_four, four[1], six[1])
    else:
        to_six = block_amax * lax.optimization_barrier(global_scale * (1 / 6))
        scaled, scales = _nvfp4_scaled(lines, to_six, global_scale, spec)
    random = None if seed is None else rounding_bytes(seed, len(lines), lines.shape[1], columnwise)
    return [elements.encode(scaled, "e2m1", random), scales, amax]


def _fp8(
    lines: Array, spec: CastSpec, dtype: DTypeLike, share: _ShareOfCopy, delayed: Array | None
) -> list[Array]:
    if spec.block > 0:
        amax, cap = _block_amax(lines, spec), np.float32(jnp.finfo(dtype).max)
    else:
        amax, cap = _largest(_magnitudes(lines), share), _FLOAT_MAX
    amax = jnp.maximum(amax, spec.epsilon)
    scales = jnp.nan_to_num(_divide(LARGEST[spec.element], amax), posinf=cap)
    scales = jnp.where((amax > 0) & jnp.isfinite(amax), scales, 1)
    if spec.power_of_two:
        scales = elements.power_of_two(scales.view(jnp.int32) >> 23)
    if delayed is not None:
        scales = jnp.where(delayed == 0, scales, delayed)
    scaled = lines * _spread(scales, spec)
    if spec.keep_nonfinite:
        scaled = jnp.where(jnp.isinf(lines), jnp.nan, scaled)
    return [elements.encode(scaled, spec.element), _divide(1, scales)]


def quantize(
    x: Array,
    spec: CastSpec,
    copies: tuple[bool, ...],
    seed: Array | None,
    sums: bool,
    share: Share | None,
    delayed: Array | None = None,
) -> tuple[list[Operand], Array | None]:
    """Returns a copy for each entry of `copies` (true for columnwise), and the column sums.

    The sums are FP32. The seed of stochastic rounding is two uint32.
    """
    padding = max(GEMM_PADDING, spec.block)
    # Without the barrier, XLA may skip the rounding of x to its own type.
    x32 = lax.optimization_barrier(x).astype(jnp.float32)
    made = []
    for columnwise in copies:
        rows, cols = stored_extents(spec, len(x), x.shape[1], columnwise)
        padded = layouts.fit(x32, round_up(rows, padding), round_up(cols, padding))
        lines = padded.T if columnwise else padded
        of_whole = functools.partial(_of_whole, share, columnwise)
        if spec.format == "nvfp4":
            codes, scales, *amax = _nvfp4(lines, spec, x.dtype, columnwise, seed, of_whole)
            if spec.row_scaled:
                amax = [amax[0][: cols if columnwise else rows, 0]]
        elif spec.format == "mxfp8":
            codes, scales, *amax = _mxfp8(lines, spec)
        else:
            codes, scales, *amax = _fp8(lines, spec, x.dtype, of_whole, delayed)
        stored = layouts.store(codes, scales, spec, columnwise, rows, cols)
        made.append(Operand(spec, columnwise, rows, cols, *stored, *amax))
    return made, x32.sum(0) if sums else None


def quantize_delayed(
    x: Array,
    spec: CastSpec,
    copies: tuple[bool, ...],
    scale: Array,
    sums: bool,
    share: Share | None,
) -> tuple[list[Operand], Array | None, Array]:
    """Casts to per-tensor FP8 with `scale` [1], or by current scaling if it is 0.

    Returns the results of `quantize`, and the amax.
    """
    magnitudes = _magnitudes(lax.optimization_barrier(x).astype(jnp.float32))
    amax = _largest(magnitudes, functools.partial(_of_whole, share, False))
    return *quantize(x, spec, copies, None, sums, lambda *_: amax, scale), amax


def read(operand: Operand) -> tuple[Array, Array]:
    """The elements, [lines, length padded to 32], and the block scale of each, in FP32."""
    spec = operand.spec
    codes, scales = layouts.load(operand)
    if scales.dtype == jnp.uint8:
        scales = elements.decode(scales, spec.scale)
    return elements.decode(codes, spec.element), _spread(scales, spec)[:, : codes.shape[1]]


def dequantize(operand: Operand, dtype: DTypeLike) -> Array:
    values, scales = read(operand)
    if operand.amax is not None:
        scales = lax.optimization_barrier(scales * operand.amax[:, None])
        scales = scales * (1 / operand.spec.nvfp4_range)
    lines = values * (operand.scale if operand.spec.block == 0 else scales)
    if operand.columnwise and operand.spec.hadamard:
        lines = hadamard.inverse(lines)
    lines = lines[:, : operand.length].astype(dtype)
    return lines.T if operand.columnwise else lines
