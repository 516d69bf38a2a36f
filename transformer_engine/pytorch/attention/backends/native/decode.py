"""The core's kernels for generation: a few queries a sequence against a plain or paged cache."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from transformer_engine.common.library import core
from transformer_engine.pytorch.attention.backends.interface import (
    Inputs,
    Problem,
    empty_lse,
    empty_rows,
)
from transformer_engine.pytorch.attention.backends.native.attention import (
    problem_fields,
    rows_fields,
    tensors_fields,
    why_not_any_kernel,
)
from transformer_engine.pytorch.quant.native.fields import enter
from transformer_engine.pytorch.quant.native.gemms import ALIGNMENT, aligned_address

if TYPE_CHECKING:
    from transformer_engine.common._core import DecodeCache

NAME = "decode"
READS_PAGES = True
CHECKS_LENGTHS = True


def _cache_fields(problem: Problem, inputs: Inputs) -> DecodeCache:
    table, mask, keys = inputs.page_table, inputs.mask, inputs.k.shape
    pages = (0, 0, 0, 0) if table is None else (table.data_ptr(), keys[0], keys[1], table.shape[1])
    if mask is None:
        return inputs.q.shape[0], keys[0], *pages, 0, (0, 0, 0, 0)
    strides = mask.expand(problem.batch, problem.heads, problem.max_q, problem.max_kv).stride()
    return inputs.q.shape[0], keys[0], *pages, mask.data_ptr(), strides


def why_not(problem: Problem) -> str | None:
    if problem.training:
        return "it has no backward pass"
    return why_not_any_kernel(problem, "mask") or core.decode_attn_why_not(problem_fields(problem))


def forward(problem: Problem, inputs: Inputs) -> tuple[Tensor, Tensor]:
    q, fields = inputs.q, problem_fields(problem)
    out, lse = empty_rows(q, problem.head_dim_v), empty_lse(q)
    if problem.packed:  # the kernel writes no row outside the sequences
        out.zero_()
        lse.fill_(-torch.inf)
    workspace, size = 0, core.decode_attn_workspace_size(fields)
    if size:
        memory = q.new_empty(size + ALIGNMENT, dtype=torch.uint8)
        workspace = aligned_address(memory)
    tensors, cache = tensors_fields(inputs, out, lse), _cache_fields(problem, inputs)
    core.decode_attn(fields, tensors, cache, workspace, size, enter(q.get_device()))
    return out, lse


def append(
    caches: tuple[Tensor, Tensor], new: tuple[Tensor, Tensor], lengths: Tensor, table: Tensor | None
) -> Tensor:
    """`pages.append` in one launch, for 16- and 32-bit tensors that are not empty."""
    (k, v), (k_cache, v_cache), device = new, caches, lengths.get_device()
    lengths, (pages, size, _, _) = lengths.contiguous(), k_cache.shape
    new_lengths, paging = torch.empty_like(lengths), (0, pages, size, 0)
    if table is not None:
        table = table.contiguous()
        paging = table.data_ptr(), pages, size, table.shape[1]
    core.append_to_cache(
        device,
        k.itemsize,
        (*k.shape, v.shape[3]),
        (rows_fields(k), rows_fields(v), rows_fields(k_cache), rows_fields(v_cache)),
        paging,
        lengths.data_ptr(),
        new_lengths.data_ptr(),
        enter(device),
    )
    torch.autograd.graph.increment_version(caches)
    return new_lengths
