"""Keeps NaN and infinity inside their packed sequence, for back ends that only mask the others.

Such a back end multiplies a neighbour's rows by a probability of 0, and 0 x NaN is NaN. So the
wrappers below zero the non-finite rows, and afterwards set to NaN the results that depend on them.
Packed tensors are [tokens, heads, d], and the flags for their rows are [tokens, heads].
"""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from transformer_engine.pytorch.attention.backends.visibility import Visibility
from transformer_engine.pytorch.attention.interface import (
    Backward,
    Forward,
    Gradients,
    Inputs,
    Outputs,
    Problem,
)


def isolate_forward(forward: Forward) -> Forward:
    return functools.partial(_forward, forward)


def isolate_backward(backward: Backward) -> Backward:
    return functools.partial(_backward, backward)


def _not_finite(*tensors: Tensor) -> Tensor:
    """Flags the rows that hold NaN or infinity in any of the tensors."""
    dtype = torch.promote_types(tensors[0].dtype, torch.float32)
    return ~torch.stack([x.sum(-1, dtype=dtype) for x in tensors]).isfinite().all(0)


def _are_known_finite(*flags: Tensor) -> bool:
    return all(x.is_cpu and not x.any() for x in flags)


def _zero_rows(inputs: Inputs, queries: Tensor, keys: Tensor) -> Inputs:
    k, v = (x.masked_fill(keys[..., None], 0) for x in (inputs.k, inputs.v))
    return inputs._replace(q=inputs.q.masked_fill(queries[..., None], 0), k=k, v=v)


def _forward(forward: Forward, problem: Problem, inputs: Inputs) -> tuple[Tensor, Tensor]:
    if not problem.packed or problem.batch == 1:
        return forward(problem, inputs)
    queries, keys = _not_finite(inputs.q), _not_finite(inputs.k, inputs.v)
    if _are_known_finite(queries, keys):
        return forward(problem, inputs)
    out, lse = forward(problem, _zero_rows(inputs, queries, keys))

    seen = Visibility(problem, inputs)
    first, end = seen.first[0], seen.end[0]
    flagged_before = torch.nn.functional.pad(keys.cumsum(0), (0, 0, 1, 0))
    sees_flagged = flagged_before[end] > flagged_before[first]
    affected = sees_flagged.repeat_interleave(problem.heads // problem.kv_heads, 1)
    affected |= queries & (first < end)[:, None]
    return out.masked_fill_(affected[..., None], torch.nan), lse.masked_fill_(affected.T, torch.nan)


def _backward(backward: Backward, problem: Problem, inputs: Inputs, outputs: Outputs) -> Gradients:
    out, lse, dout, dlse = outputs
    if not problem.packed or problem.batch == 1:
        return backward(problem, inputs, outputs)
    # A query that sees a flagged key is flagged by its output.
    queries, keys = _not_finite(inputs.q, out, dout), _not_finite(inputs.k, inputs.v)
    if dlse is not None:
        queries |= ~dlse.T.isfinite()
    if _are_known_finite(queries, keys):
        return backward(problem, inputs, outputs)
    out, dout = (x.masked_fill(queries[..., None], 0) for x in (out, dout))
    lse = lse.masked_fill(queries.T, torch.inf)  # which makes a row's probabilities zero
    dlse = None if dlse is None else dlse.masked_fill(queries.T, 0)
    finite = _zero_rows(inputs, queries, keys)
    dq, dk, dv, _, dslopes = backward(problem, finite, Outputs(out, lse, dout, dlse))

    seen = Visibility(problem, inputs)
    first, end = seen.first[0], seen.end[0]
    queries &= (first < end)[:, None]
    # Each flagged query counts for the keys from its `first` up to its `end`.
    ones = queries.unflatten(1, (problem.kv_heads, -1)).any(-1).int()
    steps = ones.new_zeros(len(dk) + 1, problem.kv_heads)
    steps.index_add_(0, first, ones).index_add_(0, end, -ones)
    affected = steps[:-1].cumsum(0)[..., None] > 0
    dk, dv = (x.masked_fill_(affected, torch.nan) for x in (dk, dv))
    return Gradients(dq.masked_fill_(queries[..., None], torch.nan), dk, dv, None, dslopes)
