"""The casts. Each multiplication and division is one FP32 operation, in the order written."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from transformer_engine.common.spec import (
    GEMM_PADDING,
    LARGEST,
    LARGEST_EXPONENT,
    NVFP4_RANGE,
    CastSpec,
    round_up,
    stored_extents,
)
from transformer_engine.pytorch.quant.interface import (
    NO_FUSION,
    Delayed,
    Fusion,
    Operand,
    Quantized,
    Share,
)
from transformer_engine.pytorch.quant.reference import (
    activations,
    elements,
    hadamard,
    layouts,
    norms,
    rotation,
    scale_search,
)
from transformer_engine.pytorch.quant.reference.folding import fold_scales
from transformer_engine.pytorch.quant.reference.philox import rounding_bytes

_FLOAT_MAX = torch.finfo(torch.float32).max


def _divide(numerator: float, denominator: Tensor) -> Tensor:
    # PyTorch evaluates `number / tensor` as a reciprocal and a multiplication, which rounds twice.
    return torch.full_like(denominator, numerator) / denominator


def _magnitudes(values: Tensor) -> Tensor:
    return values.abs().masked_fill(values.isnan(), 0)


def largest(values: Tensor) -> Tensor:
    """Returns the maximum of magnitudes along the last axis, with keepdim; 0 if it is empty."""
    return torch.nn.functional.pad(values, (0, 1)).amax(-1, keepdim=True)


def _block_amax(lines: Tensor, spec: CastSpec) -> Tensor:
    count, blocks = lines.shape[0], lines.shape[1] // spec.block
    amax = _magnitudes(lines).reshape(count, blocks, spec.block).amax(-1)
    if spec.square:
        tiles = amax.reshape(count // spec.block, spec.block, blocks).amax(1)
        amax = tiles.repeat_interleave(spec.block, dim=0)
    return amax


def _spread(scales: Tensor, spec: CastSpec) -> Tensor:
    """Block scales, repeated for each element."""
    if spec.block == 0:
        return scales
    return scales.repeat_interleave(spec.block, dim=1)


def _of_whole(maxima: Tensor, share: Share | None) -> Tensor:
    if share is not None:
        maxima = maxima.abs()  # a NaN may have its sign set
        share([maxima])
    return maxima


def _mxfp8(lines: Tensor, spec: CastSpec) -> tuple[Tensor, Tensor]:
    amax = _block_amax(lines, spec)
    if spec.floor:
        exponent = ((amax.view(torch.int32) >> 23) - LARGEST_EXPONENT[spec.element]).clamp(min=0)
        exponent = exponent.masked_fill(amax.isinf(), 254).to(torch.uint8)
    else:
        exponent = elements.encode_e8m0_up(amax * (1 / LARGEST[spec.element]))
    stored = exponent.masked_fill((exponent == 254) & spec.keep_nonfinite, 255)
    if spec.layout == "folded":
        stored = fold_scales(stored)
    multiplier = elements.decode(254 - stored.clamp(max=254), "e8m0")
    return elements.encode(lines * _spread(multiplier, spec), spec.element), stored


def _nvfp4_scaled(
    lines: Tensor, wanted: Tensor, global_scale: Tensor, spec: CastSpec
) -> tuple[Tensor, Tensor]:
    """Rounds the wanted block scales. Returns the lines divided by them, and their codes."""
    scales = elements.encode(wanted, "e4m3")
    step = elements.decode(scales, "e4m3") * _divide(1, global_scale)
    return lines * _spread(_divide(1, step).clamp(max=_FLOAT_MAX), spec), scales


def _block_errors(
    lines: Tensor, scaled: Tensor, scales: Tensor, amax: Tensor, spec: CastSpec
) -> Tensor:
    """Each block's absolute or squared error. The order of the additions is part of the format."""
    values = elements.decode(elements.encode(scaled, "e2m1"), "e2m1")
    values = values * _spread(elements.decode(scales, "e4m3"), spec) * amax
    errors = values / torch.full_like(amax, spec.nvfp4_range) - lines
    errors = errors * errors if spec.four_over_six == "MSE" else errors.abs()
    count, blocks = scales.shape
    totals = functools.reduce(torch.add, errors.view(count, blocks, spec.block).unbind(2))
    if not spec.square:
        return totals
    totals = totals.view(count // spec.block, spec.block, blocks)
    while totals.shape[1] > 1:
        totals = torch.add(*totals.chunk(2, dim=1))
    return totals[:, 0].repeat_interleave(spec.block, dim=0)


def _nvfp4_rotated(
    lines: Tensor, columnwise: bool, seed: Tensor, share: Share | None
) -> tuple[Tensor, Tensor, Tensor]:
    amax = _of_whole(largest(rotation.bounds(lines).flatten()), share)
    usable = (amax > 0) & amax.isfinite()
    global_scale = _divide(NVFP4_RANGE, amax).clamp(max=_FLOAT_MAX)
    codes, scales = rotation.encode(lines, global_scale, columnwise, seed)
    return codes * usable, scales * usable, amax


def _nvfp4(
    lines: Tensor,
    spec: CastSpec,
    dtype: torch.dtype,
    columnwise: bool,
    seed: Tensor | None,
    share: Share | None,
) -> tuple[Tensor, Tensor, Tensor]:
    if spec.rotated:
        assert seed is not None
        return _nvfp4_rotated(lines, columnwise, seed, share)
    if columnwise and spec.hadamard:
        lines = hadamard.transform(lines)
    magnitudes = lines.abs() if spec.keep_nonfinite else _magnitudes(lines)
    amax = largest(magnitudes if spec.row_scaled else magnitudes.flatten())
    amax = scale_search.stored_amax(amax, spec, dtype)
    amax = _of_whole(amax, share if columnwise or not spec.row_scaled else None)
    usable = (amax > 0) & amax.isfinite()
    global_scale = torch.where(usable, _divide(spec.encoding_range, amax).clamp(max=_FLOAT_MAX), 1)

    block_amax = _block_amax(lines, spec)
    if spec.searched:
        return *scale_search.encode(lines, block_amax, amax, global_scale), amax
    if spec.four_over_six:
        to_six = block_amax / torch.full_like(amax, 6) * global_scale
        six, four = (_nvfp4_scaled(lines, to, global_scale, spec) for to in (to_six, to_six * 1.5))
        is_four = _block_errors(lines, *four, amax, spec) < _block_errors(lines, *six, amax, spec)
        scaled = torch.where(_spread(is_four, spec), four[0], six[0])
        scales = torch.where(is_four, four[1], six[1])
    else:
        to_six = block_amax * (global_scale * (1 / 6))
        scaled, scales = _nvfp4_scaled(lines, to_six, global_scale, spec)
    if seed is None:
        return elements.encode(scaled, "e2m1"), scales, amax
    random = rounding_bytes(seed, lines.shape[0], lines.shape[1], columnwise)
    return elements.encode_e2m1_stochastic(scaled, random), scales, amax


def float_scales(amax: Tensor, spec: CastSpec, cap: float = _FLOAT_MAX) -> Tensor:
    """The FP32 scale of each amax. `cap` takes the place of an infinite one."""
    amax = amax.clamp(min=spec.epsilon)
    scales = _divide(LARGEST[spec.element], amax).nan_to_num(posinf=cap)
    scales = torch.where((amax > 0) & amax.isfinite(), scales, 1)
    return (
        (scales.view(torch.int32) & 0x7F800000).view(torch.float32) if spec.power_of_two else scales
    )


def _fp8(
    lines: Tensor, spec: CastSpec, dtype: torch.dtype, delayed: Delayed | None, share: Share | None
) -> tuple[Tensor, Tensor]:
    if spec.block > 0:
        scales = float_scales(_block_amax(lines, spec), spec, torch.finfo(dtype).max)
    else:
        amax = largest(_magnitudes(lines).flatten())
        if delayed is None:
            scales = float_scales(_of_whole(amax, share), spec)
        else:
            scales = delayed.scales.view(-1)[delayed.index, None]
            delayed.amaxes.view(-1)[delayed.index].clamp_(min=amax[0])
            if (started := delayed.has_started()) is not None:
                scales = torch.where(started, scales, float_scales(_of_whole(amax, share), spec))
    scaled = lines * _spread(scales, spec)
    if spec.keep_nonfinite:
        scaled = scaled.masked_fill(lines.isinf(), torch.nan)
    return elements.encode(scaled, spec.element), _divide(1, scales)


def _quantize_copy(
    x: Tensor,
    spec: CastSpec,
    columnwise: bool,
    seed: Tensor | None,
    delayed: Delayed | None,
    share: Share | None,
) -> Operand:
    rows, cols = stored_extents(spec, *x.shape, columnwise)  # type: ignore[call-arg]
    padding = max(GEMM_PADDING, spec.block)
    padded = layouts.fit(x.float(), round_up(rows, padding), round_up(cols, padding))
    lines = padded.T.contiguous() if columnwise else padded
    amax = None
    if spec.format == "nvfp4":
        codes, scales, amax = _nvfp4(lines, spec, x.dtype, columnwise, seed, share)
        if spec.row_scaled:
            amax = amax[: cols if columnwise else rows, 0].clone()
    elif spec.format == "mxfp8":
        codes, scales = _mxfp8(lines, spec)
    else:
        codes, scales = _fp8(lines, spec, x.dtype, delayed, share)
    data, scales = layouts.store(codes, scales, spec, columnwise, rows, cols)
    return Operand(data, scales, amax, spec, columnwise, rows, cols)


def produce(x: Tensor, fusion: Fusion) -> Tensor:
    """Applies the fusion's prologue (a norm, an activation or its gradient) to x."""
    if fusion.norm is not None:
        return norms.apply(x, fusion.norm).to(x.dtype)
    if fusion.activation is None:
        return x
    if fusion.gradient is None:
        return activations.apply(x.float(), fusion.activation).to(x.dtype)
    return activations.gradient(fusion.gradient.float(), x.float(), fusion.activation).to(x.dtype)


@torch.no_grad()
def quantize_part(
    x: Tensor,
    spec: CastSpec,
    row: bool,
    col: bool,
    seed: Tensor | None,
    fusion: Fusion,
    share: Share | None,
) -> Quantized:
    x = produce(x, fusion)
    if fusion.sums is not None:
        fusion.sums.copy_(x.sum(0, dtype=torch.float32))
    return Quantized(
        _quantize_copy(x, spec, False, seed, fusion.delayed, share) if row else None,
        _quantize_copy(x, spec, True, seed, fusion.delayed, share) if col else None,
    )


def quantize(
    x: Tensor, spec: CastSpec, row: bool, col: bool, seed: Tensor | None, fusion: Fusion = NO_FUSION
) -> Quantized:
    return quantize_part(x, spec, row, col, seed, fusion, None)


def quantize_into(
    x: Tensor, copies: Quantized, seed: Tensor | None, fusion: Fusion = NO_FUSION
) -> None:
    if fusion.skip is not None and fusion.skip:
        return
    made = quantize(x, copies.spec, copies.row is not None, copies.col is not None, seed, fusion)
    for target, source in zip(copies.tensors(), made.tensors(), strict=True):
        target.data.copy_(source)  # hidden from autograd, like the core's writes


def read(operand: Operand) -> tuple[Tensor, Tensor]:
    """The elements, [lines, length padded to 32], and the block scale of each, in FP32."""
    spec = operand.spec
    codes, scales = layouts.load(operand)
    if not scales.is_floating_point():
        scales = elements.decode(scales, spec.scale)
    return elements.decode(codes, spec.element), _spread(scales, spec)[:, : codes.shape[1]]


def dequantize(operand: Operand, dtype: torch.dtype) -> Tensor:
    values, scales = read(operand)
    if operand.amax is not None:
        scales = scales * operand.amax[:, None] * (1 / operand.spec.nvfp4_range)
    lines = values * (operand.scale if operand.spec.block == 0 else scales)
    if operand.columnwise and operand.spec.hadamard:
        lines = hadamard.inverse(lines)
    lines = lines[:, : operand.length].to(dtype)
    return (lines.T if operand.columnwise else lines).contiguous()
