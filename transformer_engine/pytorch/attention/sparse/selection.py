"""The choice of block lists, on the core where it can, and as an operator."""

from __future__ import annotations

import os

from torch import Tensor

from transformer_engine.pytorch.attention.backends.interface import Inputs, Problem, empty_lists
from transformer_engine.pytorch.attention.backends.passes import prepared
from transformer_engine.pytorch.attention.sparse import native_selection as native
from transformer_engine.pytorch.attention.sparse import reference_selection as reference
from transformer_engine.pytorch.runtime.operators import define


def select(
    q: Tensor,
    k: Tensor,
    lengths_q: Tensor | None,
    lengths_kv: Tensor | None,
    count: int,
    left: int,
    right: int,
    bottom_right: bool,
    scale: float,
) -> tuple[Tensor, Tensor]:
    """The counts and the indices."""
    if q.numel() == 0 or k.numel() == 0:
        counts, indices = empty_lists(q, count)
        return counts.zero_(), indices.fill_(-1)
    (batch, max_q, heads, width), (_, max_kv, kv_heads, _) = q.shape, k.shape
    sizes = batch, heads, kv_heads, max_q, max_kv, width, width
    padded = lengths_q is not None or lengths_kv is not None
    problem = Problem(q.device, q.dtype, *sizes, scale, left, right, bottom_right, padded=padded)
    inputs = prepared(problem, Inputs(q, k, k, lengths_q=lengths_q, lengths_kv=lengths_kv))
    use_core = os.environ.get("NVTE_BACKEND") != "reference" and native.takes(problem)
    return (native.select if use_core else reference.select)(problem, inputs, count)


SELECT = define(
    "select_blocks(Tensor q, Tensor k, Tensor? lengths_q, Tensor? lengths_kv, SymInt count, "
    "SymInt left, SymInt right, bool bottom_right, float scale) -> (Tensor, Tensor)",
    select,
    lambda q, k, lengths_q, lengths_kv, count, *_: empty_lists(q, count),
)
