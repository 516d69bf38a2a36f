"""A linear head and its loss, computed one chunk of logits at a time.

x is [tokens, hidden] and w is [classes, hidden]. A token's gradient needs the logsumexp of all its
logits, and a class's gradient needs all tokens, so there are two ways to cut the logits:

- By class, which serves any gradient of the tokens' losses. Each row of dw comes from one GEMM, and
  only the small dx is accumulated, in FP32. Forward keeps as many chunks as it has room for, first
  in the memory that backward will fill with dw. Backward computes the other chunks again.
- By token, for the summed loss of a frozen w. Forward computes dx right away, and keeps no logits.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from transformer_engine.common.plan import LinearPlan
from transformer_engine.pytorch.linear.passes import columns_of, rotation_seeds
from transformer_engine.pytorch.loss.objective import Objective, loss_dtype
from transformer_engine.pytorch.quant import (
    Epilogue,
    dequantize,
    gemm_into,
    plain_gemm_into,
    quantize,
)

LOGITS_BY_CLASS = 2**25  # in a chunk
LOGITS_BY_TOKEN = 2**27
MIN_CHUNK = 1024  # classes or tokens. With fewer, the GEMMs wait for the accumulator's memory.
_TILE = 256  # a chunk is a multiple of this, so that GEMM tiles and scaling blocks are whole
_ROW_ALIGNMENT = 128  # of the logits, in elements. cuBLAS is slow on rows that are not aligned.

Gradients = list[Tensor | None]  # dx, dw and dbias


class Head(NamedTuple):
    """logits = x w^T + bias, in x's dtype. With a plan, the GEMMs' operands are quantized."""

    x: Tensor
    w: Tensor
    bias: Tensor | None
    plan: LinearPlan | None  # if it is mixed, its backward pass is rotated
    seeds: tuple[Tensor | None, Tensor | None] = None, None  # of that rotation, for all chunks

    def for_backward(self) -> Head:
        dgrad = None if self.plan is None else self.plan.gemms()[1]
        return self if dgrad is None else self._replace(seeds=rotation_seeds(dgrad, self.x.device))

    def cast(self, role: str, matrix: Tensor, row: bool, col: bool) -> tuple[Any, Any]:
        """The rowwise and columnwise operand of x, w or dy. Only those asked for need exist."""
        if self.plan is None:
            matrix = matrix.to(self.x.dtype)
            return matrix, matrix.T
        seed, other_seed = self.seeds
        if seed is None:
            return quantize(matrix, getattr(self.plan, role), row, col)
        rotated = getattr(self.plan.gemms()[1], role)
        if role == "dy":
            return quantize(matrix, rotated, row, col, seed=seed)
        multiplied = quantize(matrix, getattr(self.plan, role), row or col, False).row
        if multiplied is None or not col:
            return multiplied, None
        return multiplied, columns_of(dequantize(multiplied, self.x.dtype), rotated, other_seed)

    def gemm(self, a: Any, b: Any, out: Tensor, beta: float = 0) -> None:
        if self.plan is None:
            plain_gemm_into(a, b, out, Epilogue(beta=beta))
        else:
            gemm_into(a, b, out, self.plan.precision, Epilogue(beta=beta))

    def logits(self, x_row: Any, w_row: Any, classes: slice, out: Tensor) -> None:
        bias = None if self.bias is None else self.bias[classes].to(out.dtype).contiguous()
        if self.plan is not None:
            gemm_into(x_row, w_row, out, self.plan.precision, Epilogue(bias))
        elif bias is None:
            torch.mm(x_row, w_row.T, out=out)
        else:
            torch.addmm(bias, x_row, w_row.T, out=out)

    def empty_logits(self, tokens: int, classes: int) -> Tensor:
        return self.x.new_empty(tokens, _padded(classes))[:, :classes]

    def empty_kept(self, in_dw: bool, keep_bytes: int) -> Kept:
        x, w = self.x, self.w
        # Backward overwrites the logits in order, so a class's logits must outsize its row of dw.
        in_dw = in_dw and x.shape[0] * x.itemsize >= w.shape[1] * w.itemsize
        needed = x.shape[0] * _padded(w.shape[0])
        if in_dw:  # less what dw holds, at whose end up to a chunk stays unused
            needed -= w.numel() * w.itemsize // x.itemsize
            needed += max(LOGITS_BY_CLASS, x.shape[0] * MIN_CHUNK)
        extra = torch.sym_max(torch.sym_min(keep_bytes // x.itemsize, needed), 0)
        return Kept(w.new_empty(w.shape if in_dw else (0,)), x.new_empty(extra))


class Kept(NamedTuple):
    """The memory in which forward leaves logits for backward. Either part may be empty."""

    in_dw: Tensor  # of w's shape and dtype
    extra: Tensor


def _padded(classes: int) -> int:
    return (classes + _ROW_ALIGNMENT - 1) // _ROW_ALIGNMENT * _ROW_ALIGNMENT


def _chunk_size(count: int, logits_each: int, logits: int) -> int:
    """The size that cuts `count` tokens or classes into even chunks of about `logits`."""
    largest = max(logits // max(logits_each, 1) // _TILE * _TILE, MIN_CHUNK)
    chunks = max(math.ceil(count / largest), 1)
    return max(math.ceil(count / (chunks * _TILE)), 1) * _TILE


def _cut(begin: int, end: int, size: int) -> list[slice]:
    return [slice(start, min(start + size, end)) for start in range(begin, end, size)]


def _places(head: Head, chunks: Sequence[slice], memory: Tensor) -> list[Any]:
    """Lays out the logits of as many of the first chunks as fit in `memory`."""
    tokens, free = len(head.x), memory.view(-1).view(head.x.dtype)
    places = []
    for classes in chunks:
        width = classes.stop - classes.start
        size = tokens * _padded(width)
        if size > len(free):
            break
        places.append(free[:size].view(tokens, _padded(width))[:, :width])
        free = free[size:]
    return places


def _lent_rows(head: Head, kept: Kept) -> int:
    """How many of dw's last rows hold a chunk's gradient until backward reaches their classes.

    None do unless the caller wants the least memory: those classes need narrow, slower chunks.
    """
    if kept.in_dw.numel() == 0 or kept.extra.numel() > 0:
        return 0
    width = _chunk_size(len(head.w), len(head.x), LOGITS_BY_CLASS)
    chunk_bytes, row_bytes = len(head.x) * width * head.x.itemsize, head.w[0].nbytes
    rows = math.ceil(chunk_bytes / row_bytes)
    rows += (len(head.w) - rows) % _TILE
    return rows if width > MIN_CHUNK and 4 * rows <= len(head.w) else 0


def _class_chunks(head: Head, kept: Kept, overwritten: bool = False) -> list[tuple[slice, Any]]:
    """Each chunk's classes, and the place where its logits are kept or None.

    Forward and backward run the same GEMMs. Logits that differed by a rounding would not match the
    saved logsumexp.
    """
    classes, lent = len(head.w), _lent_rows(head, kept)
    width = _chunk_size(classes, len(head.x), LOGITS_BY_CLASS)
    chunks = _cut(0, classes - lent, width) + _cut(classes - lent, classes, MIN_CHUNK)
    places = _places(head, chunks, kept.in_dw[: classes - lent])
    if overwritten:
        places = [None] * len(places)
    places += _places(head, chunks[len(places) :], kept.extra)
    return list(itertools.zip_longest(chunks, places))


def forward_by_class(
    head: Head, target: Tensor, kept: Kept, objective: Objective
) -> tuple[Tensor, Tensor, Tensor]:
    """Fills `kept`. Returns each token's loss, and the factors and columns that backward needs."""
    targets, parts = objective.locate(target, len(head.w)), []
    x_row, _ = head.cast("x", head.x, True, False)
    for classes, logits in _class_chunks(head, kept):
        if logits is None:
            logits = head.empty_logits(len(head.x), classes.stop - classes.start)
        head.logits(x_row, head.cast("w", head.w[classes], True, False)[0], classes, logits)
        parts.append(objective.statistics(logits, targets.columns, classes.start))
    return *objective.losses(torch.cat(parts, 2), targets), targets.columns


def backward_by_class(
    head: Head,
    factors: Tensor,
    columns: Tensor,
    kept: Kept,
    overwritten: bool,
    gradients: Gradients,
    objective: Objective,
) -> None:
    """Fills the gradients that are not None. dx is in FP32 or better, and dw may be `kept.in_dw`.

    `overwritten` says that an earlier backward pass has used `kept.in_dw` so.
    """
    head = head.for_backward()
    dx, dw, dbias = gradients
    chunks = _class_chunks(head, kept, overwritten)
    first_lent = len(head.w) - _lent_rows(head, kept)
    recomputes = any(logits is None for _, logits in chunks)
    x_row, x_col = head.cast("x", head.x, recomputes, dw is not None)
    for classes, logits in chunks:
        w_row, w_col = head.cast("w", head.w[classes], logits is None, dx is not None)
        if dw is not None and classes.stop <= first_lent < len(dw):
            (dy,) = _places(head, [classes], dw[first_lent:])
        else:
            dy = head.empty_logits(len(head.x), classes.stop - classes.start)
        if logits is None:
            head.logits(x_row, w_row, classes, dy)
        objective.gradient(dy if logits is None else logits, columns, factors, dy, classes.start)
        dy_row, dy_col = head.cast("dy", dy, dx is not None, dw is not None)
        if dx is not None:
            head.gemm(dy_row, w_col, dx, beta=int(classes.start > 0))
        if dw is not None:
            head.gemm(dy_col, x_col, dw[classes])
        if dbias is not None:
            dbias[classes] = dy.sum(0, dtype=factors.dtype)
        del dy, dy_row, dy_col  # the next chunk reuses their memory
    if dx is not None:
        objective.sum_over_ranks_(dx)


def narrow_in_place(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounds a contiguous matrix into the start of its own memory, an eighth at a time."""
    if values.dtype == dtype:
        return values
    rounded = values.view(-1).view(dtype)[: values.numel()].view(values.shape)
    for target, source in zip(rounded.chunk(8), values.chunk(8), strict=True):
        target.copy_(source.to(dtype))
    return rounded


def forward_by_token(head: Head, target: Tensor, objective: Objective) -> tuple[Tensor, Tensor]:
    """Returns each token's loss, and dx for their sum, in FP32 or better."""
    head = head.for_backward()
    targets, width = objective.locate(target, len(head.w)), len(head.w)
    dx = head.x.new_empty(head.x.shape, dtype=loss_dtype(head.x.dtype))
    w_row, w_col = head.cast("w", head.w, True, True)
    # Ranks exchange statistics for each chunk, so their chunks must not depend on their widths.
    size = _chunk_size(len(head.x), width, 0 if objective.group else LOGITS_BY_TOKEN)
    chunks = _cut(0, len(head.x), size) or [slice(0, 0)]
    buffer, losses = head.empty_logits(chunks[0].stop, width), []
    for tokens in chunks:
        logits, own = buffer[: tokens.stop - tokens.start], targets.rows(tokens)
        head.logits(head.cast("x", head.x[tokens], True, False)[0], w_row, slice(None), logits)
        own_losses, factors = objective.losses(objective.statistics(logits, own.columns), own)
        losses.append(own_losses)
        objective.gradient(logits, own.columns, factors, logits)
        head.gemm(head.cast("dy", logits, True, False)[0], w_col, dx[tokens])
    objective.sum_over_ranks_(dx)
    return torch.cat(losses), dx
