"""A group of dense layers, each on its own run of one matrix's rows.

Any group can run expert by expert, through `dense`. Where the core has recordings, and the experts
that have rows are quantized alike, those run as one batch, and the copies that it makes for the
backward pass are kept in two pools.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from transformer_engine.common.plan import LinearPlan
from transformer_engine.pytorch.linear import dense, passes
from transformer_engine.pytorch.linear.batches import run_batch
from transformer_engine.pytorch.linear.dense import Dense, Note, Wanted
from transformer_engine.pytorch.linear.main_grad import placeholder_gradient
from transformer_engine.pytorch.linear.members import Each, Pool, PoolLayout, Rows
from transformer_engine.pytorch.linear.recordings import has_recordings
from transformer_engine.pytorch.quant import Delayed, Fusion
from transformer_engine.pytorch.quant.delayed.state import GRADIENT_ENTRIES, of_product
from transformer_engine.pytorch.runtime.operators import is_plain, is_traced
from transformer_engine.pytorch.runtime.streams import side_by_side

_Value = TypeVar("_Value")
_Gradients = tuple[Tensor | None, Tensor | None]  # of a weight and its bias


class Batch(NamedTuple):
    """The experts that have rows."""

    experts: list[int]
    bounds: list[int]
    counts: list[int]
    layouts: Sequence[PoolLayout | None] = ()  # of x's pool and of the weights'

    def among(self, values: Sequence[_Value]) -> list[_Value]:
        return [values[index] for index in self.experts]


class Group(NamedTuple):
    """What backward needs to know, besides the tensors that were kept."""

    notes: list[Note]
    bounds: Sequence[int]  # expert i takes the rows from bounds[i] to bounds[i + 1]
    width: int
    batch: Batch | None


def _batch_for(
    x: Tensor,
    layers: Sequence[Dense],
    plan: LinearPlan,
    wanted: Sequence[Wanted],
    bounds: Sequence[int],
) -> Batch | None:
    """The same with and without a dispatch mode, since a checkpoint's passes must keep the same."""
    experts = [index for index in range(len(layers)) if bounds[index] < bounds[index + 1]]
    # This also queues the test of their scales on the calling stream, ahead of the experts' own.
    if any(dense.may_lack_scales(layers[index]) for index in experts):
        return None
    if plan.backward_override is not None or not is_plain(x) or not has_recordings(x.device):
        return None
    kinds = set()
    for index in experts:
        layer = layers[index]
        if layer.keep_input or (layer.copies is None and not is_plain(layer.weight)):
            return None
        kinds.add((wanted[index], layer.copies is None))
    if len(kinds) != 1:
        return None
    edges = [*(bounds[index] for index in experts), bounds[-1]]
    return Batch(experts, edges, [last - first for first, last in itertools.pairwise(edges)])


def _batch_forward(
    x: Tensor, layers: Sequence[Dense], plan: LinearPlan, y: Tensor, wanted: Wanted, batch: Batch
) -> tuple[Pool | None, Pool | None]:
    """`layers` are the batch's."""
    x_pool = w_pool = None
    if wanted.dw is not None:
        x_pool = Pool.empty(x, len(layers), plan.x, batch.counts, x.shape[1])
    if wanted.dx is not None and layers[0].copies is None:
        w_pool = Pool.empty(x, len(layers), plan.w, y.shape[1], x.shape[1])
    arguments = (
        Rows(x, batch.bounds),
        Each([layer.weight if layer.copies is None else layer.copies.row for layer in layers]),
        Each([dense.bias_for(layer, y.dtype) for layer in layers]),
        Rows(y, batch.bounds),
        Fusion(delayed=Each([layer.delayed for layer in layers])),  # type: ignore[arg-type]
        plan,
        x_pool is not None,
        w_pool is not None,
    )
    run_batch(passes.forward, batch.counts, arguments, (None, x_pool, w_pool))
    return x_pool, w_pool


def forward(
    x: Tensor,
    layers: Sequence[Dense],
    plan: LinearPlan | None,
    dtype: torch.dtype,
    wanted: Sequence[Wanted],
    bounds: Sequence[int],
) -> tuple[Tensor, list[Any], Group]:
    """y, the values to keep, and what else backward needs.

    Those values are each expert's x, then each one's weight, then for a batch its pools' memory.
    """
    y = x.new_empty(len(x), layers[0].weight.shape[0], dtype=dtype)
    batch = None
    if plan is not None and not torch.compiler.is_compiling():
        batch = _batch_for(x, layers, plan, wanted, bounds)

    def expert(index: int) -> tuple[Any, Any, Note]:
        layer, first, last = layers[index], bounds[index], bounds[index + 1]
        if batch is None or first == last:
            made = dense.forward(x[first:last], layer, plan, y[first:last], wanted[index])
            return made.x, made.w, made.note
        given = None if layer.copies is None or wanted[index].dx is None else layer.copies.col
        return None, given, dense.note_for(layer, plan, wanted[index])

    results = side_by_side(x, len(layers), expert, independent=batch is None)
    kept = [result[0] for result in results] + [result[1] for result in results]
    if plan is not None and batch is not None:
        pools = _batch_forward(x, batch.among(layers), plan, y, wanted[batch.experts[0]], batch)
        kept += [None if pool is None else pool.memory for pool in pools]
        if pools[0] is not None:
            # A checkpoint compares the shapes that its two passes keep, and a pool's hides counts.
            kept.append(x.new_empty(0, hash(tuple(bounds)) % 2**40))
        batch = batch._replace(layouts=[None if pool is None else pool.layout for pool in pools])
    return y, kept, Group([result[2] for result in results], bounds, x.shape[1], batch)


def _batch_backward(
    dy: Tensor,
    dx: Tensor | None,
    x: Pool | None,
    w: Pool | Each,
    scales: Sequence[Delayed | None],
    group: Group,
    batch: Batch,
) -> list[_Gradients]:
    notes = batch.among(group.notes)
    plan, wanted, height = notes[0].plan, notes[0].wanted, dy.shape[1]
    targets, betas, dws = [], [], []
    for note in notes:
        target, beta = dense.main_grad_for(note, dy)
        if target is None and wanted.dw is not None:
            target = dy.new_empty(height, group.width, dtype=wanted.dw)
        weight = note.main_grad_of
        dws.append(target if weight is None else placeholder_gradient(weight))
        targets.append(target)
        betas.append(beta)
    dbiases = [
        None if wanted.dbias is None else dy.new_empty(height, dtype=wanted.dbias) for _ in notes
    ]

    arguments = (
        Rows(dy, batch.bounds),
        Fusion(delayed=Each(batch.among(scales))),  # type: ignore[arg-type]
        x,
        w,
        plan,
        None if dx is None else Rows(dx, batch.bounds),
        Each(targets),
        Each(betas),
        wanted.dbias,
    )
    results = (None, None, None if wanted.dbias is None else Each(dbiases))
    run_batch(passes.backward, batch.counts, arguments, results)
    return list(zip(dws, dbiases, strict=True))


def _unpool(pool: Pool | None, batch: Batch, kept: list[Any]) -> None:
    if pool is not None:
        for member, expert in enumerate(batch.experts):
            kept[expert] = pool.member(member)


def backward(dy: Tensor, kept: list[Any], group: Group) -> list[Tensor | None]:
    """dx, then the gradients of each expert's weight and bias."""
    notes, bounds, width, batch = group
    count, dtype = len(notes), notes[0].wanted.dx
    xs, ws, memories = kept[:count], kept[count : 2 * count], kept[2 * count :]
    dx = None if dtype is None else dy.new_empty(len(dy), width, dtype=dtype)
    opened = notes[0].gradient_scales()
    scales = [
        None if opened is None else of_product(opened, note.product, GRADIENT_ENTRIES)
        for note in notes
    ]
    # This also queues the test of their scales on the calling stream, ahead of the experts' own.
    may_lack_scales = not torch.compiler.is_compiling() and any(
        entry is not None and first < last and entry.may_lack_scales(False)
        for entry, first, last in zip(scales, bounds, bounds[1:], strict=False)
    )
    main_grads = [] if is_traced(dy) else dense.main_grads_of(notes)
    independent = len({main_grad.data_ptr() for main_grad in main_grads}) == len(main_grads)

    batched: dict[int, _Gradients] = {}
    if batch is not None:
        # A saved-tensor hook need not give back the same strides.
        x_pool, w_pool = (
            None if layout is None else Pool(memories[at].contiguous(), layout)
            for at, layout in enumerate(batch.layouts)
        )
        can_record = not (may_lack_scales or is_traced(dy))
        if independent and can_record and all(map(dense.is_aligned, main_grads)):
            w = Each(batch.among(ws)) if w_pool is None else w_pool
            made = _batch_backward(dy, dx, x_pool, w, scales, group, batch)
            batched = dict(zip(batch.experts, made, strict=True))
        else:
            _unpool(x_pool, batch, xs)
            _unpool(w_pool, batch, ws)

    def expert(index: int) -> _Gradients:
        if index in batched:
            return batched[index]
        rows = slice(bounds[index], bounds[index + 1])
        own = xs[index], ws[index], notes[index], scales[index]
        return dense.backward(dy[rows], *own, None if dx is None else dx[rows])[1:]

    results = side_by_side(dy, count, expert, independent and not batched)
    return [dx, *[gradient for result in results for gradient in result]]
