"""The core's choice of block lists."""

from __future__ import annotations

import torch
from torch import Tensor

from transformer_engine.common.library import core
from transformer_engine.pytorch.attention.backends.interface import Inputs, Problem, empty_lists
from transformer_engine.pytorch.attention.backends.native.attention import (
    address_of,
    problem_fields,
    rows_fields,
)
from transformer_engine.pytorch.quant import native
from transformer_engine.pytorch.quant.native.fields import enter
from transformer_engine.pytorch.quant.native.gemms import ALIGNMENT, aligned_address

_WIDEST = 256


def takes(problem: Problem) -> bool:
    return (
        problem.device.type == "cuda"
        and problem.dtype in (torch.float16, torch.bfloat16)
        and problem.head_dim % 8 == 0
        and problem.head_dim <= _WIDEST
        and problem.scale > 0
        and native.why_not(problem.device) is None
    )


def select(problem: Problem, inputs: Inputs, count: int) -> tuple[Tensor, Tensor]:
    q = inputs.q
    counts, indices = empty_lists(q, count)
    fields = problem_fields(problem, inputs._replace(block_indices=indices))
    size = core.select_blocks_workspace_size(fields)
    memory = q.new_empty(size + ALIGNMENT, dtype=torch.uint8)
    selection = (
        rows_fields(q),
        rows_fields(inputs.k),
        address_of(inputs.lengths_q),
        address_of(inputs.lengths_kv),
        count,
        counts.data_ptr(),
        indices.data_ptr(),
    )
    core.select_blocks(fields, selection, aligned_address(memory), size, enter(q.get_device()))
    return counts, indices
