"""Moves rows between tokens and experts.

There are T tokens with K choices each, and R rows. `slots[t, k]` is the row that holds token t's
k-th copy, or -1, and no row is named twice. Spreading and merging are each other's gradient, so no
pass adds atomically and every run gives the same bits. No shape depends on a value.

`malformed` is None, or one boolean that says whether the caller's indices were wrong. If it is true
the results and their gradients are NaN. Reading it would wait for the GPU.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

_SPARE_BAGS = 64


def _fresh(result: Tensor) -> Tensor:
    """Clones under torch.compile, which removes the copy again. PyTorch 2.11 gives zero gradients
    if an autograd function returns an intermediate, as after an in-place operation."""
    return result.clone() if torch.compiler.is_compiling() else result


def _take(x: Tensor, index: Tensor) -> Tensor:
    """x[index], with zeros where the index is negative."""
    if x.shape[0] == 0:
        return x.sum(0).expand(index.shape[0], -1).clone()  # zeros that stay in the graph
    return _fresh(x.index_select(0, index.clamp(min=0)).masked_fill_(index[:, None] < 0, 0))


def _owners(slots: Tensor, rows: int) -> Tensor:
    """For each row, its position in the flattened slots, or -1."""
    flat = slots.flatten().long()
    target = torch.where((flat >= 0) & (flat < rows), flat, rows)
    positions = torch.arange(flat.shape[0], device=flat.device)
    return flat.new_full((rows + 1,), -1).scatter(0, target, positions)[:rows]


def is_malformed_map(slots: Tensor, rows: int) -> Tensor:
    """Returns a boolean tensor: whether a slot is below -1, past the last row, or repeated."""
    flat = slots.flatten().long()
    named = torch.zeros(rows + 2, dtype=torch.bool, device=flat.device)
    named = named.index_fill(0, flat.clamp(-1, rows) + 1, True)
    return named[1:-1].sum() != (flat != -1).sum()


def _nan_if(malformed: Tensor, value: float, like: Tensor) -> Tensor:
    return like.new_full((), value).masked_fill(malformed, torch.nan)


def _spread(x: Tensor, slots: Tensor, rows: int, malformed: Tensor | None) -> Tensor:
    tokens = _owners(slots, rows) // slots.shape[1]
    if malformed is None or x.shape[0] == 0:
        return _take(x, tokens)
    y = x.index_select(0, tokens.clamp(min=0))
    filler, unowned = _nan_if(malformed, 0, x), (tokens[:, None] < 0) | malformed
    return _fresh(torch.where(unowned, filler, y))


def _merge(y: Tensor, slots: Tensor, malformed: Tensor | None) -> Tensor:
    """Sums each token's rows with `embedding_bag`, which reads each row once."""
    (tokens, choices), (rows, width) = slots.shape, y.shape
    if tokens == 0 or y.numel() == 0:
        zeros = y.new_zeros(tokens, width)
        return zeros if malformed is None else zeros.masked_fill(malformed, torch.nan)
    flat = slots.flatten().long()
    seen = ((flat >= 0) & (flat < rows)).cumsum(0)
    positions = torch.searchsorted(seen, torch.arange(1, rows + 1, device=y.device))
    members = flat[positions.clamp(max=flat.shape[0] - 1)].clamp(0, rows - 1)
    ends = seen[choices - 1 :: choices]
    if malformed is not None:  # an empty bag would stay zero, so each token gets a row
        ends = ends.where(~malformed, torch.arange(1, tokens + 1, device=y.device))
    ends = ends.clamp(max=rows)
    # The members that stand for unused rows go to spare bags: several, as a bag is summed serially.
    shares = torch.arange(1, _SPARE_BAGS, device=y.device) * (rows - ends[-1:]) // _SPARE_BAGS
    starts = torch.cat([ends.new_zeros(1), ends, ends[-1:] + shares])
    # The CPU's BF16 kernel rounds ties away from zero.
    table = y.to(torch.promote_types(y.dtype, torch.float32)) if y.device.type == "cpu" else y
    # Weights of NaN cost no further pass over the sums.
    weights = None if malformed is None else _nan_if(malformed, 1, table).repeat(rows)
    sums = torch.nn.functional.embedding_bag(
        members, table.contiguous(), starts, mode="sum", per_sample_weights=weights
    )
    # Autograd forbids writing to a view that a function returns.
    return _fresh(sums[:tokens].to(y.dtype).detach())


class _Spread(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, slots: Tensor, rows: int, malformed: Tensor | None) -> Tensor:
        ctx.save_for_backward(slots, malformed)
        return _spread(x, slots, rows, malformed)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None, None, None]:
        return merge(dy, *ctx.saved_tensors), None, None, None


class _Merge(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, slots: Tensor, malformed: Tensor | None) -> Tensor:
        ctx.save_for_backward(slots, malformed)
        ctx.rows = y.shape[0]
        return _merge(y, slots, malformed)

    @staticmethod
    def backward(ctx: Any, dx: Tensor) -> tuple[Tensor, None, None]:
        slots, malformed = ctx.saved_tensors
        return spread(dx, slots, ctx.rows, malformed), None, None


def spread(x: Tensor, slots: Tensor, rows: int, malformed: Tensor | None = None) -> Tensor:
    """[T, H] to [R, H]: each row is a copy of its token, or zeros if it has none."""
    y: Tensor = _Spread.apply(x, slots, rows, malformed)
    return y


def merge(y: Tensor, slots: Tensor, malformed: Tensor | None = None) -> Tensor:
    """[R, H] to [T, H]: each token is the sum of its rows, taken in FP32 or wider."""
    x: Tensor = _Merge.apply(y, slots, malformed)
    return x


def spread_choices(
    values: Tensor, slots: Tensor, rows: int, malformed: Tensor | None = None
) -> Tensor:
    """[T, K] to [R]: each row gets the value of the choice that it holds."""
    chosen = _take(values.reshape(-1, 1), _owners(slots, rows)).squeeze(1)
    return chosen if malformed is None else chosen * _nan_if(malformed, 1, chosen)
