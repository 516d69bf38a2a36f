"""Searches five E4M3 scales for the one with the least squared error in a block of NVFP4."""

from __future__ import annotations

import torch
from torch import Tensor

from transformer_engine.common.spec import LARGEST_SCALE_CODE, SEARCH_OFFSETS, CastSpec
from transformer_engine.pytorch.quant.reference import elements


def stored_amax(amax: Tensor, spec: CastSpec, dtype: torch.dtype) -> Tensor:
    """A search rounds an FP32 amax up to its range times 2^n, if the input's dtype holds that."""
    if not spec.searched:
        return amax
    exponent = (amax.view(torch.int32) + (0x7FFFFF - spec.range_mantissa)) & 0x7F800000
    rounded = (exponent | spec.range_mantissa).view(torch.float32)
    fits = (amax > 0) & (amax < rounded) & (rounded <= torch.finfo(dtype).max)
    return torch.where(fits, rounded, amax)


def scale_codes_above(magnitudes: Tensor) -> Tensor:
    """The code of the smallest scale above each magnitude, or that of the largest scale."""
    nearest = elements.encode(magnitudes, "e4m3")
    above = nearest + (elements.decode(nearest, "e4m3") <= magnitudes)
    return above.clamp(max=LARGEST_SCALE_CODE)


def _squared_errors(magnitudes: Tensor, scales: Tensor) -> Tensor:
    """Adds in FP16: the squares of elements 0-3 and 8-11 in order, the others, and the two sums."""
    rounded = elements.decode(elements.encode(magnitudes / scales, "e2m1"), "e2m1")
    squares = (magnitudes - rounded * scales).square()
    sums = torch.zeros_like(squares[..., :2])
    for index in (0, 1, 2, 3, 8, 9, 10, 11):
        sums = (sums + squares[..., [index, index + 4]]).half().float()
    return sums.sum(-1, keepdim=True).half()


def encode(
    lines: Tensor, block_amax: Tensor, amax: Tensor, global_scale: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns the codes of the elements and of the scales. Of equal errors the first counts.

    If the amax is not finite, all codes are zero.
    """
    first = scale_codes_above(block_amax * global_scale * (1 / 7))[..., None]
    binade = (elements.decode(first, "e4m3").view(torch.int32) & 0x7F800000).view(torch.float32)

    # Each magnitude moves to the middle of its cell, on a grid of 1/32 of the first scale's binade.
    # That changes no rounding, and makes the errors exact in FP16.
    blocks = lines.view(*block_amax.shape, 16)
    factor = (global_scale[..., None] / (16 * binade)).clamp(max=torch.finfo(torch.float32).max)
    cells = ((blocks.abs() * factor).nan_to_num(0).clamp(max=1) * 512).floor()
    magnitudes = (cells + 0.5) / 32

    candidates = (first + first.new_tensor(SEARCH_OFFSETS)).clamp(max=LARGEST_SCALE_CODE)
    scales = elements.decode(candidates, "e4m3") / binade
    errors = torch.cat([_squared_errors(magnitudes, each) for each in scales.split(1, -1)], -1)
    best = errors.argmin(-1, keepdim=True)

    is_used = (block_amax > 0) & amax.isfinite()
    codes = elements.encode(magnitudes / scales.gather(-1, best), "e2m1") * is_used[..., None]
    codes += 8 * ((codes > 0) & blocks.signbit()).to(torch.uint8)  # a zero takes no sign
    return codes.view(lines.shape), candidates.gather(-1, best)[..., 0] * is_used
