"""Takes operands apart for save_for_backward, so that checkpoints and hooks see their tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from transformer_engine.pytorch.quant import Operand


def save(ctx: Any, values: Sequence[Operand | Tensor | None]) -> None:
    tensors: list[Tensor | None] = []
    operands: list[Any] = []  # the position of each one among the values, and its other fields
    for position, value in enumerate(values):
        if isinstance(value, Operand):
            data, scale, amax, spec, columnwise, rows, cols = value
            tensors += (data, scale, amax)
            operands.append((position, (spec, columnwise, rows, cols)))
        else:
            tensors.append(value)
    ctx.save_for_backward(*tensors)
    ctx.operands = operands


def restore(ctx: Any) -> list[Any]:
    values = list(ctx.saved_tensors)
    for at, fields in ctx.operands:
        data, scale, amax = values[at : at + 3]
        # A saved-tensor hook need not give back the same strides.
        values[at : at + 3] = [Operand(data.contiguous(), scale.contiguous(), amax, *fields)]
    return values
