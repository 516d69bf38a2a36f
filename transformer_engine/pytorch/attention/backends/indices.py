"""Turns malformed cu_seqlens, lengths and block lists into NaN, in plain PyTorch.

Nothing here reads a value on the host. The core does the same in one kernel.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from transformer_engine.pytorch.attention.backends.block_table import malformed_lists
from transformer_engine.pytorch.attention.interface import Inputs, Problem


def are_malformed(cu_seqlens: Tensor, rows: int) -> Tensor:
    """Returns a boolean tensor: whether cu_seqlens fail to start at 0, fall, or exceed `rows`."""
    falls = (cu_seqlens[1:] < cu_seqlens[:-1]).any()
    return falls | (cu_seqlens[0] != 0) | (cu_seqlens[-1] > rows)


def lengths_of(cu_seqlens: Tensor) -> Tensor:
    """Returns the sequences' lengths, or -1 for all of them if cu_seqlens do not start at 0."""
    return cu_seqlens.diff().masked_fill(cu_seqlens[:1] != 0, -1)


def _malformed_planes(
    rows: int, longest: int, cu_seqlens: Tensor | None, lengths: Tensor | None
) -> Tensor | bool:
    if cu_seqlens is None:
        return False if lengths is None else (lengths < 0) | (lengths > min(rows, longest))
    capacity = cu_seqlens.diff()
    used = capacity if lengths is None else lengths
    too_long = used > capacity.clamp(max=longest)
    return are_malformed(cu_seqlens, rows) | ((used < 0) | too_long).any()


def check_indices(problem: Problem, inputs: Inputs, results: Sequence[Tensor]) -> None:
    """Fills with NaN the results of each sequence that has malformed indices.

    The results are [b, rows, heads, width]. Packed ones have no batch axis, and are filled whole.
    """
    queries = inputs.q.shape[-3], problem.max_q, inputs.cu_seqlens_q, inputs.lengths_q
    keys = inputs.key_rows(), problem.max_kv, inputs.cu_seqlens_kv, inputs.lengths_kv
    malformed = _malformed_planes(*queries) | _malformed_planes(*keys)
    if inputs.block_counts is not None:
        malformed = malformed | malformed_lists(inputs, problem.max_kv)
    if isinstance(malformed, Tensor):
        for x in results:
            x.masked_fill_(malformed[..., None, None, None], torch.nan)
