"""Converts between a copy's stored bytes and its codes and scales laid out line by line."""

from __future__ import annotations

import torch
from torch import Tensor

from transformer_engine.common.spec import (
    GEMM_PADDING,
    CastSpec,
    ceil_div,
    copy_shapes,
    has_swizzled_scales,
    is_stored_across,
    round_up,
)
from transformer_engine.pytorch.quant.interface import Operand


def fit(matrix: Tensor, rows: int, cols: int) -> Tensor:
    """The matrix cut or zero-padded to [rows, cols]."""
    kept = matrix[:rows, :cols]
    fitted = matrix.new_zeros(rows, cols)
    fitted[: kept.shape[0], : kept.shape[1]] = kept
    return fitted


def swizzle(scales: Tensor) -> Tensor:
    """Padded [lines, blocks] scales, reordered into 128x4 tiles."""
    lines, blocks = scales.shape
    tiles = scales.reshape(lines // 128, 4, 32, blocks // 4, 4)
    return tiles.permute(0, 3, 2, 1, 4).reshape(lines, blocks)


def unswizzle(scales: Tensor) -> Tensor:
    lines, blocks = scales.shape
    tiles = scales.reshape(lines // 128, blocks // 4, 32, 4, 4)
    return tiles.permute(0, 3, 2, 1, 4).reshape(lines, blocks)


def store(
    codes: Tensor, scales: Tensor, spec: CastSpec, columnwise: bool, rows: int, cols: int
) -> tuple[Tensor, Tensor]:
    """The stored form of codes and scales whose lines are padded to whole blocks both ways."""
    data_shape, scale_shape = copy_shapes(spec, rows, cols, columnwise)
    if spec.block == 0:
        return fit(codes, *data_shape), scales
    scales = scales[: cols if columnwise else rows]
    if spec.format == "fp8_block":
        scales = scales[:: spec.block] if spec.square else scales.T
        return fit(codes, *data_shape), fit(scales, *scale_shape)
    if is_stored_across(spec, columnwise):
        codes, scales = codes.T, scales.T
    if spec.element == "e2m1":
        codes = codes[:, 0::2] | codes[:, 1::2] << 4
    scales = fit(scales, *scale_shape)
    if has_swizzled_scales(spec):
        scales = swizzle(scales).contiguous()
    return fit(codes, *data_shape), scales


def load(operand: Operand) -> tuple[Tensor, Tensor]:
    """Codes [lines, length padded to 32], and block scales [lines, blocks] or [lines, 1]."""
    spec, codes, scales = operand.spec, operand.data, operand.scale
    length = round_up(operand.length, GEMM_PADDING)
    if is_stored_across(spec, operand.columnwise):
        codes, scales = codes.T, scales.T
    if spec.element == "e2m1":
        codes = torch.stack((codes & 15, codes >> 4), dim=-1).flatten(-2)
    codes = fit(codes, operand.lines, length)
    if spec.block == 0:
        return codes, scales.new_ones(operand.lines, 1)
    if spec.format == "fp8_block":
        scales = scales.repeat_interleave(spec.block, dim=0) if spec.square else scales.T
    elif has_swizzled_scales(spec):
        scales = unswizzle(scales)
    scales = scales[:, : ceil_div(operand.length, spec.block)]
    return codes, fit(scales, operand.lines, ceil_div(length, spec.block))
