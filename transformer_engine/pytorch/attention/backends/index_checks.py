"""Checks the values of attention's cu_seqlens, lengths, page table and block lists.

Malformed values on the CPU raise. Reading values on a GPU would synchronize, so there the back ends
clamp the indices, and a kernel after them turns the affected results into NaN.
"""

from __future__ import annotations

import functools
import itertools
import os
import reprlib
from collections.abc import Sequence

import torch
from torch import Tensor

from transformer_engine.common.arguments import env_flag
from transformer_engine.pytorch.attention.backends import indices, pages
from transformer_engine.pytorch.attention.backends.block_table import check_entries
from transformer_engine.pytorch.attention.backends.native import attention as native_attention
from transformer_engine.pytorch.attention.backends.native import decode
from transformer_engine.pytorch.attention.interface import Inputs, Problem
from transformer_engine.pytorch.quant import native
from transformer_engine.pytorch.runtime.operators import is_traced


def _can_read(x: Tensor) -> bool:
    """Whether the values are on the host, or NVTE_DEBUG=1 allows a wait for the GPU."""
    return x.is_cpu or (env_flag("NVTE_DEBUG") and not torch.cuda.is_current_stream_capturing())


def _readable(x: Tensor | None) -> list[int] | None:
    return x.tolist() if x is not None and _can_read(x) else None


@functools.cache
def _has_core(device: torch.device) -> bool:
    return native.why_not(device) is None


def uses_core(device: torch.device) -> bool:
    wanted = device.type == "cuda" and os.environ.get("NVTE_BACKEND") != "reference"
    return wanted and _has_core(device)


def _check_values(
    side: str, x: Tensor, longest: int, cu_seqlens: Tensor | None, lengths: Tensor | None
) -> None:
    sizes = None
    if (offsets := _readable(cu_seqlens)) is not None:
        sizes = [end - start for start, end in itertools.pairwise(offsets)]
        if offsets[0] != 0 or min(sizes, default=0) < 0 or offsets[-1] > x.shape[0]:
            raise ValueError(
                f"cu_seqlens_{side} is {reprlib.repr(offsets)}; it must start at 0, never fall, "
                f"and end within the {x.shape[0]} tokens"
            )
    if (used := _readable(lengths)) is not None:
        limits = sizes or [x.shape[-3]] * len(used)
        if not all(0 <= length <= limit for length, limit in zip(used, limits, strict=True)):
            raise ValueError(
                f"the {side} lengths are {reprlib.repr(used)}; each must be between 0 and its "
                f"sequence's room, of {reprlib.repr(limits)}"
            )
    found = max((sizes if lengths is None else used) or [0])
    if found > longest:
        raise ValueError(f"max_seqlen_{side} is {longest}, but a sequence has {found} tokens")


def check_readable_pages(inputs: Inputs, longest: int) -> None:
    if inputs.page_table is not None and _can_read(inputs.page_table):
        pages.check_pages(inputs, longest)


def check_readable(problem: Problem, inputs: Inputs) -> None:
    """Raises for malformed indices, if the host can read them."""
    if problem.packed or problem.padded:
        _check_values("q", inputs.q, problem.max_q, inputs.cu_seqlens_q, inputs.lengths_q)
        if inputs.page_table is None:
            _check_values("kv", inputs.k, problem.max_kv, inputs.cu_seqlens_kv, inputs.lengths_kv)
        else:
            check_readable_pages(inputs, problem.max_kv)
    if inputs.block_counts is not None and _can_read(inputs.block_counts):
        check_entries(inputs, problem.max_kv)


def needs_device_check(problem: Problem, inputs: Inputs) -> bool:
    has_indices = problem.packed or problem.padded or inputs.block_counts is not None
    return has_indices and problem.batch > 0 and not _can_read(inputs.q)


def check_on_device(problem: Problem, inputs: Inputs, results: Sequence[Tensor]) -> None:
    """Fills with NaN the [b, rows, heads, width] results of sequences with malformed indices."""
    backend = native_attention if uses_core(problem.device) else indices
    backend.check_indices(problem, inputs, results)


def append_to_cache(
    caches: tuple[Tensor, Tensor], new: tuple[Tensor, Tensor], lengths: Tensor, table: Tensor | None
) -> Tensor:
    """Writes new keys and values after each sequence's `lengths`, like `pages.append`."""
    tensors = *caches, *new
    if (
        not any(map(is_traced, (*tensors, lengths)))
        and uses_core(lengths.device)
        and all(x.stride(-1) == 1 and x.itemsize <= 4 and x.numel() for x in tensors)
    ):
        return decode.append(caches, new, lengths, table)
    return pages.append(caches, new, lengths, table)
