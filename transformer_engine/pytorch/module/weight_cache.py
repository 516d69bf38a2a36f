"""Keeps a weight's copies from one microbatch to the next, without letting them go stale.

Version counters miss writes through `.data`, through a flat buffer and by PyTorch's fused
optimizers. So each later microbatch also compares a checksum of the weight, on its device, and
casts it again only if that changed. This reads the weight once, and waits for nothing.
"""

from __future__ import annotations

import functools
import itertools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from transformer_engine.common.spec import CastSpec
from transformer_engine.pytorch import quant
from transformer_engine.pytorch.quant import Delayed, Fusion, Quantized


@functools.cache
def _period(rows: int, width: int) -> int:
    """A distance at which no two words of one row, or of one column, lie apart."""
    longer = itertools.count(max(rows, width) * 8 // 5 + 1)  # a period of width + 1 is a diagonal
    return next(period for period in longer if math.gcd(period, width) == 1)


def _checksum(weight: Tensor) -> Tensor:
    """The weight's bits as integer words, and the sum of every `_period`th word.

    Each word of a row or a column goes into another sum, so any change to one row or one column
    shows, and so does a swap of two. Changes elsewhere would have to cancel in every sum.
    """
    rows = (weight.T if weight.T.is_contiguous() else weight).contiguous()
    per_word = 8 // rows.element_size()
    if rows.shape[1] % per_word == 0 and rows.storage_offset() % per_word == 0:
        words = rows.view(-1).view(torch.int64)
    else:
        words = rows.view(-1).view(torch.int16 if per_word == 4 else torch.int32)
    period = _period(len(rows), len(words) // len(rows))
    whole = len(words) // period * period
    return torch.cat((words[:whole].view(-1, period).sum(0), words[whole:]))


class _Entry(NamedTuple):
    form: tuple[object, ...]
    copies: Quantized
    checksum: Tensor


class WeightCache:
    """One entry for each of a layer's weights. A copy or a pickle of it starts empty."""

    def __init__(self) -> None:
        self._entries: dict[int, _Entry] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return WeightCache, ()

    def clear(self) -> None:
        self._entries.clear()

    def copies_of(
        self, index: int, weight: Tensor, spec: CastSpec, delayed: Delayed | None, refresh: bool
    ) -> Quantized:
        col = torch.is_grad_enabled() or weight.requires_grad
        weight = weight.detach()
        inference = torch.is_inference_mode_enabled()
        version = None if weight.is_inference() else weight._version
        form: tuple[object, ...] = (
            spec,
            delayed is None,
            col,
            inference,
            version,
            weight.shape,
            weight.dtype,
        )
        form += (weight.stride(), weight.storage_offset(), weight.device)
        checksum, entry = _checksum(weight), self._entries.pop(index, None)
        if refresh or entry is None or entry.form != form:
            del entry  # frees the old copies first
            copies = quant.quantize(weight, spec, True, col, Fusion(delayed=delayed))
        else:
            copies, unchanged = entry.copies, checksum.eq(entry.checksum).all()
            quant.quantize_into(weight, copies, Fusion(delayed=delayed, skip=unchanged))
        self._entries[index] = _Entry(form, copies, checksum)
        return copies
