"""Quantizes weights as a forward pass does, for te.load and te.export."""

from __future__ import annotations

import torch
from torch import Tensor

from transformer_engine.common.spec import LARGEST, CastSpec
from transformer_engine.pytorch import quant
from transformer_engine.pytorch.quant.casts import quantize_with_amax
from transformer_engine.pytorch.quant.reference import elements
from transformer_engine.pytorch.serving.formats import FORMATS, TILE, Rows, rows_of, values_of
from transformer_engine.pytorch.serving.weights import ExpertStack


def row_copy(values: Tensor, spec: CastSpec, amax: float | None = None) -> quant.Operand:
    """Casts a matrix. `amax` is that of all the weights that share its tensor scale."""
    if amax is None:
        row = quant.quantize(values, spec, True, False).row
    else:
        shared = values.new_tensor([amax], dtype=torch.float32)
        row = quantize_with_amax(values, spec, False, shared).row
    assert row is not None
    return row


def parts_for(stack: ExpertStack, spec: CastSpec) -> int:
    """Into how many matrices to cut an expert: a tile must not span its gate and its up."""
    is_gated = stack.parameter == "gate_up_proj" and getattr(stack.layer, "is_concatenated", True)
    has_shared_tile = spec.format == "fp8_block" and stack.matrix().shape[1] // 2 % TILE != 0
    return 2 if is_gated and has_shared_tile else 1


def _nearest_rows(name: str, values: Tensor, spec: CastSpec, amax: float | None) -> Rows:
    if spec.format == "nvfp4" and not spec.square:  # whose packed scales may have been searched
        spec = spec.with_options("MSE", spec.headroom)
    if spec.format != "fp8_block" or spec.square:
        return rows_of(name, row_copy(values, spec, amax))
    scales = values.abs().amax(-1, keepdim=True).float() / LARGEST["e4m3"]
    scales = scales.masked_fill(scales == 0, 1)
    return Rows("fp8_row", elements.encode(values.float() / scales, "e4m3"), scales)


def merged_rows(name: str, values: Tensor, spec: CastSpec, amax: float | None, seed: int) -> Rows:
    """Quantizes a matrix that was packed in `spec` until an adapter was added to it.

    Its values lie close to the format's grid, so rounding to nearest would give back the old codes
    and drop the adapter. Stochastic rounding keeps the adapter in expectation.
    """
    nearest = _nearest_rows(name, values, spec, amax)
    has_nibbles = FORMATS[nearest.format].per_byte == 2
    element, one, largest, sign = (
        ("e2m1", 0x22, 7, 8) if has_nibbles else ("e4m3", 0x38, 0x7E, 0x80)
    )
    grid = elements.decode(
        torch.arange(largest + 1, dtype=torch.uint8, device=values.device), element
    )
    scales = values_of(nearest._replace(codes=torch.full_like(nearest.codes, one)))
    scaled = (values.abs() / scales).nan_to_num_(0, 0).contiguous()
    below = torch.bucketize(scaled, grid[1:-1], right=True, out_int32=True)
    fraction = (scaled - grid[below]) / grid.diff()[below]
    generator = torch.Generator(values.device).manual_seed(seed)
    thresholds = torch.rand(values.shape, generator=generator, device=values.device)
    # A value that differs from the grid's only by the rounding of its dtype has not changed.
    thresholds.masked_fill_(values_of(nearest).to(values.dtype) == values, 0.5)
    codes = (
        below.to(torch.uint8) + (fraction > thresholds) + values.signbit().to(torch.uint8) * sign
    )
    return nearest._replace(codes=codes[:, 0::2] | codes[:, 1::2] << 4 if has_nibbles else codes)
