"""Takes operands apart for save_for_backward, so that checkpoints and hooks see their tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from transformer_engine.pytorch.quant import Operand


def save(ctx: Any, values: Sequence[Operand | Tensor | None]) -> None:
    tensors: list[Tensor | None] = []
    forms: list[Any] = []
    for value in values:
        if isinstance(value, Operand):
            data, scale, amax, spec, columnwise, rows, cols = value
            tensors += (data, scale, amax)
            forms.append((spec, columnwise, rows, cols))
        else:
            tensors.append(value)
            forms.append(None)
    ctx.save_for_backward(*tensors)
    ctx.forms = forms


def restore(ctx: Any) -> list[Any]:
    tensors, values, at = ctx.saved_tensors, [], 0
    for form in ctx.forms:
        if form is None:
            values.append(tensors[at])
            at += 1
        else:
            # A saved-tensor hook need not give back the same strides.
            data, scale = tensors[at].contiguous(), tensors[at + 1].contiguous()
            values.append(Operand(data, scale, tensors[at + 2], *form))
            at += 3
    return values
