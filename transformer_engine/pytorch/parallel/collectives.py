"""Casts and gathers of a matrix whose rows are spread over the ranks of a process group.

All ranks make the same calls, also those without rows. `counts` is each rank's number of rows.
A group of one goes through the same collectives. These run eagerly, outside compiled graphs.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from transformer_engine.common.spec import CastSpec
from transformer_engine.pytorch.parallel import shards
from transformer_engine.pytorch.parallel.shards import why_not as why_not
from transformer_engine.pytorch.quant.casts import quantize_part, raise_to
from transformer_engine.pytorch.quant.interface import NO_FUSION, Fusion, Quantized
from transformer_engine.pytorch.quant.reference.scale_search import stored_amax

T = TypeVar("T")
U = TypeVar("U")


def eager(function: T) -> T:
    """torch.compiler.disable, with the function's type kept."""
    return cast(T, torch.compiler.disable(function))


class Pending(Generic[T]):
    """A collective that has started. Work that is queued before `wait` overlaps with it."""

    def __init__(self, work: Any, finish: Callable[[], T]) -> None:
        self._work, self._finish = work, functools.cache(finish)

    def then(self, change: Callable[[T], U]) -> Pending[U]:
        return Pending(self, lambda: change(self.wait()))

    def wait(self) -> T:
        if self._work is not None:
            self._work.wait()
            self._work = None
        return self._finish()


def check_group(name: str, group: Any) -> Any:
    """Checks and returns a process group. None is the default group."""
    if not (dist.is_available() and dist.is_initialized()):
        raise RuntimeError(f"{name} needs torch.distributed.init_process_group to be called first")
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"{name} must be a process group that this rank is in, not {group!r}")
    return group


def _all_gather(own: Tensor, group: Any) -> tuple[Tensor, Any]:
    """Starts an all-gather. Returns the [ranks, *own.shape] result and the work that fills it."""
    ranks = dist.get_world_size(group)
    received = own.new_empty(ranks, *own.shape)
    if own.numel() == 0:
        return received, None
    start = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)  # its newer name
    return received, start(received.view(-1), own.view(-1), group, True)


@eager
def exchange(numbers: Sequence[int], device: torch.device, group: Any) -> list[list[int]]:
    """All-gathers a few integers, such as row counts. The host waits for the device."""
    received, work = _all_gather(torch.tensor(numbers, dtype=torch.int64, device=device), group)
    return Pending(work, received.tolist).wait()


def _raise_to_largest(maxima: list[Tensor], groups: Sequence[Any]) -> None:
    joined = torch.cat([each.view(-1) for each in maxima]) if len(maxima) > 1 else maxima[0]
    if joined.numel() == 0:
        return
    for group in groups:
        # Magnitudes sort like their bits, with NaN highest. A maximum of floats may drop a NaN.
        dist.all_reduce(joined.view(torch.int32), dist.ReduceOp.MAX, group)
    if len(maxima) > 1:
        torch._foreach_copy_(maxima, joined.split([len(each) for each in maxima]))


@eager
def quantize_shard(
    x: Tensor,
    spec: CastSpec,
    row: bool,
    col: bool,
    groups: Sequence[Any],
    fusion: Fusion = NO_FUSION,
    amax: Tensor | None = None,
) -> Quantized:
    """Casts this rank's part of a matrix with the maxima of the whole.

    The matrix is spread over each of `groups`. NVFP4 and current scaling take one small all-reduce
    per group. Delayed scales must be equal on all ranks already, and take it only while an entry
    has no scale yet. `fusion.sums` gets this part's sums. NVFP4's amax is no less than any rank's
    `amax`.
    """

    def share(maxima: list[Tensor]) -> None:
        if amax is not None:
            raise_to(maxima, stored_amax(amax, spec, x.dtype))
        _raise_to_largest(maxima, groups)

    if col and spec.layout == "folded":
        spec = spec.with_layout("gemm")  # the GEMM folds the columns once they are whole
    return quantize_part(x, spec, row, col, fusion, share)


def _counts_or_even(counts: Sequence[int] | None, rows: int, group: Any) -> Sequence[int]:
    ranks = dist.get_world_size(group)
    if counts is not None and (len(counts) != ranks or counts[dist.get_rank(group)] != rows):
        raise ValueError(f"counts is {list(counts)}, but this rank of {ranks} has {rows} rows")
    return [rows] * ranks if counts is None else counts


@eager
def gather(
    copies: Quantized, group: Any, counts: Sequence[int] | None = None
) -> Pending[Quantized]:
    """Starts one all-gather of the shards from `quantize_shard`. Without `counts`, all are equal.

    The result has the bytes of the unsharded cast.
    """
    first, row, col = copies.row or copies.col, copies.row is not None, copies.col is not None
    assert first is not None
    rows, form = _counts_or_even(counts, first.rows, group), (first.spec, first.cols, row, col)
    reason = why_not(first.spec, rows, col)
    if reason is not None:
        raise ValueError(reason)
    received, work = _all_gather(shards.pack(copies, rows), group)
    return Pending(work, lambda: shards.join(received, rows, *form))


def _padded(x: Tensor, rows: int) -> Tensor:
    return (
        x.contiguous()
        if len(x) == rows
        else torch.cat((x, x.new_zeros(rows - len(x), *x.shape[1:])))
    )


@eager
def gather_rows(x: Tensor, group: Any, counts: Sequence[int] | None = None) -> Pending[Tensor]:
    """Starts an all-gather of a plain tensor along its first dimension."""
    rows = _counts_or_even(counts, len(x), group)
    received, work = _all_gather(_padded(x.detach(), max(rows)), group)
    if min(rows) == max(rows):
        return Pending(work, lambda: received.flatten(0, 1))
    return Pending(work, lambda: torch.cat([received[rank, :n] for rank, n in enumerate(rows)]))


@eager
def reduce_scatter_rows(
    x: Tensor, group: Any, counts: Sequence[int] | None = None
) -> Pending[Tensor]:
    """Starts a reduce-scatter of x along its first dimension, summing in x's dtype."""
    ranks, x = dist.get_world_size(group), x.detach()
    rows = [len(x) // ranks] * ranks if counts is None else list(counts)
    if len(rows) != ranks or sum(rows) != len(x):
        raise ValueError(f"{len(x)} rows cannot be scattered to {ranks} ranks as {rows}")
    if min(rows) != max(rows):
        x = torch.cat([_padded(part, max(rows)) for part in x.split(rows)])
    own, work = x.new_empty(max(rows), *x.shape[1:]), None
    if own.numel() > 0:
        start = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
        work = start(own, x.contiguous(), group=group, async_op=True)
    # Autograd forbids in-place changes to a view that a function returns.
    count = rows[dist.get_rank(group)]
    return Pending(work, lambda: own if count == len(own) else own[:count])
