"""The core's rotary embedding."""

from __future__ import annotations

from torch import Tensor

from transformer_engine.common.library import core
from transformer_engine.pytorch.quant.native.fields import DTYPE_CODES, enter, index_of


def rotate_into(
    source: Tensor,
    target: Tensor,
    tables: tuple[Tensor, Tensor] | None,
    interleaved: bool,
    transposed: bool,
) -> None:
    """Both tensors are [a, b, groups, heads, features], with adjacent features.

    The tables, without which this is a copy, are FP32 cosines and sines [a, b, 1, width] of the
    same strides.
    """
    rows = 0, 0, 0, 0, 0
    if tables is not None:
        cos, sin = tables
        rows = cos.shape[-1], cos.data_ptr(), sin.data_ptr(), cos.stride(0), cos.stride(1)
    index = index_of(source.device)
    core.rotate(
        index,
        DTYPE_CODES[source.dtype],
        source.shape,
        rows,
        interleaved,
        transposed,
        (source.data_ptr(), source.stride()[:4]),
        (target.data_ptr(), target.stride()[:4]),
        enter(index),
    )
