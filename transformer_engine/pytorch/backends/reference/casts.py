"""MXFP8 and NVFP4. Every product and quotient is one FP32 operation, in the order written."""

from __future__ import annotations

import torch
from torch import Tensor

from transformer_engine.common.spec import GEMM_PADDING, CastSpec, round_up
from transformer_engine.pytorch.backends.interface import Operand, Quantized
from transformer_engine.pytorch.backends.reference import elements, hadamard, layouts
from transformer_engine.pytorch.backends.reference.philox import rounding_bytes

NVFP4_RANGE = elements.LARGEST["e4m3"] * elements.LARGEST["e2m1"]
_FLOAT_MAX = torch.finfo(torch.float32).max
_LARGEST_EXPONENT = {"e4m3": 8, "e5m2": 15}


def _divide(numerator: float, denominator: Tensor) -> Tensor:
    # PyTorch evaluates `number / tensor` as a reciprocal and a product, which rounds twice.
    return torch.full_like(denominator, numerator) / denominator


def _magnitudes(values: Tensor) -> Tensor:
    return values.abs().masked_fill(values.isnan(), 0)


def largest(values: Tensor) -> Tensor:
    """The maximum of non-negative values along the last axis, which stays; 0 if there are none."""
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
    return scales if spec.layout == "folded" else scales.repeat_interleave(spec.block, dim=1)


def _mxfp8(lines: Tensor, spec: CastSpec) -> tuple[Tensor, Tensor]:
    amax = _block_amax(lines, spec)
    if spec.floor:
        exponent = ((amax.view(torch.int32) >> 23) - _LARGEST_EXPONENT[spec.element]).clamp(min=0)
        exponent = exponent.masked_fill(amax.isinf(), 254).to(torch.uint8)
    else:
        exponent = elements.encode_e8m0_up(amax * (1 / elements.LARGEST[spec.element]))
    if spec.layout == "folded":
        exponent = largest(exponent).clamp(min=1)
    multiplier = elements.decode(254 - exponent, "e8m0")
    codes = elements.encode(lines * _spread(multiplier, spec), spec.element)

    infinite = exponent == 254
    if spec.layout == "folded":
        return codes, elements.decode(exponent, "e8m0").masked_fill(infinite, torch.inf)
    return codes, exponent.masked_fill(infinite & spec.keep_nonfinite, 255)


def _nvfp4(
    lines: Tensor, spec: CastSpec, columnwise: bool, seed: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    if columnwise and spec.hadamard:
        lines = hadamard.transform(lines)
    amax = largest((lines.abs() if spec.keep_nonfinite else _magnitudes(lines)).flatten())
    usable = (amax > 0) & amax.isfinite()
    global_scale = torch.where(usable, _divide(NVFP4_RANGE, amax).clamp(max=_FLOAT_MAX), 1)

    scales = elements.encode(_block_amax(lines, spec) * (global_scale * (1 / 6)), "e4m3")
    step = elements.decode(scales, "e4m3") * _divide(1, global_scale)
    scaled = lines * _spread(_divide(1, step).clamp(max=_FLOAT_MAX), spec)
    if seed is None:
        return elements.encode(scaled, "e2m1"), scales, amax
    random = rounding_bytes(seed, lines.shape[0], lines.shape[1], columnwise)
    return elements.encode_e2m1_stochastic(scaled, random), scales, amax


def _quantize_copy(x: Tensor, spec: CastSpec, columnwise: bool, seed: Tensor | None) -> Operand:
    rows, cols = x.shape
    padded = layouts.fit(x.float(), round_up(rows, GEMM_PADDING), round_up(cols, GEMM_PADDING))
    lines = padded.T.contiguous() if columnwise else padded
    amax = None
    if spec.format == "nvfp4":
        codes, scales, amax = _nvfp4(lines, spec, columnwise, seed)
    else:
        codes, scales = _mxfp8(lines, spec)
    data, scales = layouts.store(codes, scales, spec, columnwise, rows, cols)
    return Operand(data, scales, amax, spec, columnwise, rows, cols)


def quantize(x: Tensor, spec: CastSpec, row: bool, col: bool, seed: Tensor | None) -> Quantized:
    x = x.detach()
    return Quantized(
        _quantize_copy(x, spec, False, seed) if row else None,
        _quantize_copy(x, spec, True, seed) if col else None,
    )


def read(operand: Operand) -> tuple[Tensor, Tensor]:
    """The elements, [lines, length padded to 32], and the block scale of each, in FP32."""
    spec = operand.spec
    codes, scales = layouts.load(operand)
    if spec.layout != "folded":
        scales = elements.decode(scales, spec.scale)
    return elements.decode(codes, spec.element), _spread(scales, spec)


def dequantize(operand: Operand, dtype: torch.dtype) -> Tensor:
    values, scales = read(operand)
    if operand.amax is not None:
        scales = scales * operand.amax * (1 / NVFP4_RANGE)
    lines = values * scales
    if operand.columnwise and operand.spec.hadamard:
        lines = hadamard.inverse(lines)
    lines = lines[:, : operand.length].to(dtype)
    return (lines.T if operand.columnwise else lines).contiguous()
