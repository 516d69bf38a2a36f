"""The core's casts."""

from __future__ import annotations

import torch
from torch import Tensor

from transformer_engine.common.fields import FIRST_PASS, SECOND_PASS
from transformer_engine.common.library import core
from transformer_engine.common.spec import GEMM_PADDING, CastSpec, has_maxima, round_up
from transformer_engine.pytorch.backends.interface import (
    NO_FUSION,
    Fusion,
    Operand,
    Quantized,
    Share,
    empty_copies,
)
from transformer_engine.pytorch.backends.native.fields import (
    enter,
    matrix_fields,
    quantize_call,
    quantized_fields,
    scratch_for,
)


def quantize_into(
    x: Tensor, copies: Quantized, seed: Tensor | None, fusion: Fusion = NO_FUSION
) -> None:
    index, x = x.get_device(), x.resolve_neg()
    scratch = scratch_for(x, copies.spec, fusion, torch.empty, x.device)
    core.quantize(quantize_call(x, copies, seed, fusion, scratch, index), enter(index))


def quantize(
    x: Tensor, spec: CastSpec, row: bool, col: bool, seed: Tensor | None, fusion: Fusion = NO_FUSION
) -> Quantized:
    rows, width = x.shape
    copies = empty_copies(spec, rows, fusion.output_width(width), row, col, x.device)
    quantize_into(x, copies, seed, fusion)
    return copies


def _share_maxima(copies: Quantized, scratch: Tensor | None, share: Share) -> None:
    held = [copy for copy in copies if copy is not None]
    if copies.spec.format == "fp8":
        assert scratch is not None
        share([scratch[-1:]], (0, 1))
    elif copies.spec.format == "nvfp4":
        share([copy.amax for copy in held if copy.amax is not None], (0, 1))
    else:
        for copy in held:
            share([copy.scale], (0,) if copy.columnwise else (1,))


def quantize_part(
    x: Tensor,
    spec: CastSpec,
    row: bool,
    col: bool,
    seed: Tensor | None,
    fusion: Fusion,
    share: Share,
) -> Quantized:
    index, x = x.get_device(), x.resolve_neg()
    copies = empty_copies(spec, len(x), fusion.output_width(x.shape[1]), row, col, x.device)
    if fusion.delayed is not None or not has_maxima(spec):
        quantize_into(x, copies, seed, fusion)
        return copies
    scratch = scratch_for(x, spec, fusion, torch.empty, x.device)
    core.quantize(quantize_call(x, copies, seed, fusion, scratch, index, FIRST_PASS), enter(index))
    _share_maxima(copies, scratch, share)
    core.quantize(quantize_call(x, copies, seed, fusion, scratch, index, SECOND_PASS), enter(index))
    return copies


def dequantize(operand: Operand, dtype: torch.dtype) -> Tensor:
    out = operand.data.new_empty(operand.rows, operand.cols, dtype=dtype)
    index = out.get_device()
    core.dequantize(quantized_fields(operand, index), matrix_fields(out, index), enter(index))
    return out


def decode(operand: Operand, dtype: torch.dtype) -> Tensor:
    """Element times block scale: [lines, length padded to 32]."""
    out = operand.data.new_empty(operand.lines, round_up(operand.length, GEMM_PADDING), dtype=dtype)
    index = out.get_device()
    source = quantized_fields(operand, index)
    core.decode(source, operand.columnwise, matrix_fields(out, index), enter(index))
    return out
