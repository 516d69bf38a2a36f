"""The core's pass that turns malformed indices into NaN. It is one small launch."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from transformer_engine.common.library import core
from transformer_engine.pytorch.attention.backends.interface import Inputs, Problem, key_rows
from transformer_engine.pytorch.attention.backends.native.attention import (
    address_of,
    blocks_fields,
    list_sizes,
    rows_fields,
)
from transformer_engine.pytorch.quant.native.fields import enter


def check_indices(problem: Problem, inputs: Inputs, results: Sequence[Tensor]) -> None:
    """As in backends/indices.py."""
    device = inputs.q.get_device()
    of_q = address_of(inputs.cu_seqlens_q), address_of(inputs.lengths_q)
    of_kv = address_of(inputs.cu_seqlens_kv), address_of(inputs.lengths_kv)
    indices = (
        device,
        problem.batch,
        problem.heads,
        (inputs.q.shape[-3], problem.max_q, *of_q),
        (key_rows(inputs), problem.max_kv, *of_kv),
        *list_sizes(inputs),
        blocks_fields(inputs),
    )
    fields = [(rows_fields(x), x.size(-3), x.size(-2), x.size(-1), x.itemsize) for x in results]
    core.attn_check_indices(indices, fields, enter(device))
