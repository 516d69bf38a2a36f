"""The core's casts."""

from __future__ import annotations

import torch
from torch import Tensor

from transformer_engine.common.fields import FIRST_PASS, SECOND_PASS
from transformer_engine.common.library import core
from transformer_engine.common.spec import GEMM_PADDING, CastSpec, has_maxima, round_up
from transformer_engine.pytorch.quant.interface import (
    NO_FUSION,
    Fusion,
    Operand,
    Quantized,
    Share,
    empty_copies,
)
from transformer_engine.pytorch.quant.native.fields import (
    enter,
    matrix_fields,
    quantize_call,
    quantized_fields,
    scratch_for,
)


def _cast(
    x: Tensor, copies: Quantized, seed: Tensor | None, fusion: Fusion, share: Share | None
) -> None:
    index = x.get_device()
    scratch = scratch_for(x, copies.spec, fusion)
    if share is None:
        core.quantize(quantize_call(x, copies, seed, fusion, scratch, index), enter(index))
        return
    core.quantize(quantize_call(x, copies, seed, fusion, scratch, index, FIRST_PASS), enter(index))
    _share_maxima(copies, scratch, share)
    core.quantize(quantize_call(x, copies, seed, fusion, scratch, index, SECOND_PASS), enter(index))


def quantize_into(
    x: Tensor,
    copies: Quantized,
    seed: Tensor | None,
    fusion: Fusion = NO_FUSION,
    share: Share | None = None,
) -> None:
    x, delayed = x.resolve_neg(), fusion.delayed
    _cast(x, copies, seed, fusion, share if delayed is None else None)
    started = None if delayed is None else delayed.has_started()
    if started is not None:
        # A second cast, by current scaling, which the device skips if the delayed scale was good.
        skip = started if fusion.skip is None else started | fusion.skip
        _cast(x, copies, seed, fusion._replace(sums=None, delayed=None, skip=skip), share)


def quantize(
    x: Tensor, spec: CastSpec, row: bool, col: bool, seed: Tensor | None, fusion: Fusion = NO_FUSION
) -> Quantized:
    rows, width = x.shape
    copies = empty_copies(spec, rows, fusion.output_width(width), row, col, x.device)
    quantize_into(x, copies, seed, fusion)
    return copies


def _share_maxima(copies: Quantized, scratch: Tensor | None, share: Share) -> None:
    if copies.spec.format == "fp8":
        assert scratch is not None
        share([scratch[-1:]])
    else:
        share([copy.amax for copy in copies if copy is not None and copy.amax is not None])


def quantize_part(
    x: Tensor,
    spec: CastSpec,
    row: bool,
    col: bool,
    seed: Tensor | None,
    fusion: Fusion,
    share: Share,
) -> Quantized:
    copies = empty_copies(spec, len(x), fusion.output_width(x.shape[1]), row, col, x.device)
    quantize_into(x, copies, seed, fusion, share if has_maxima(spec) else None)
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
