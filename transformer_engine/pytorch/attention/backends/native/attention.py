"""The core's attention kernels, as two back ends. Those for SM120 also run on SM90."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from transformer_engine.common.library import DType, NotSupportedError, core
from transformer_engine.pytorch.attention.backends.interface import (
    Gradients,
    Inputs,
    Problem,
    empty_lse,
    empty_rows,
    why_not_extras,
)
from transformer_engine.pytorch.quant import native
from transformer_engine.pytorch.quant.native.fields import enter, index_of
from transformer_engine.pytorch.quant.native.gemms import ALIGNMENT, aligned_address

if TYPE_CHECKING:
    from transformer_engine.common._core import AttnBlocks, AttnProblem, AttnRows, AttnTensors

_DTYPES = {torch.float16: DType.kFloat16.value, torch.bfloat16: DType.kBFloat16.value}


def list_sizes(inputs: Inputs) -> tuple[int, int]:
    """The width of the block lists, and the number of their patterns."""
    if inputs.block_indices is None:
        return 0, 0
    return inputs.block_indices.shape[-1], 0 if inputs.patterns is None else len(inputs.patterns)


def problem_fields(problem: Problem, inputs: Inputs | None = None, kernels: int = 0) -> AttnProblem:
    """Without inputs, those of the least call that the problem describes."""
    rows_q, rows_kv = problem.max_q, problem.max_kv
    list_width, patterns = int("blocks" in problem.extras), 0
    if inputs is not None:
        rows_q, rows_kv = inputs.q.shape[-3], inputs.k.shape[-3]
        list_width, patterns = list_sizes(inputs)
    return (
        index_of(problem.device),
        _DTYPES[problem.dtype],
        problem.batch,
        problem.heads,
        problem.kv_heads,
        rows_q,
        rows_kv,
        problem.head_dim,
        problem.head_dim_v,
        problem.scale,
        problem.left,
        problem.right,
        problem.bottom_right,
        problem.packed,
        problem.deterministic,
        kernels,
        list_width,
        patterns,
    )


def rows_fields(x: Tensor) -> AttnRows:
    strides = x.stride()
    return x.data_ptr(), strides[0], strides[-3], strides[-2]


def address_of(x: Tensor | None) -> int:
    return 0 if x is None else x.data_ptr()


def blocks_fields(inputs: Inputs) -> AttnBlocks:
    if inputs.block_counts is None:
        return 0, 0, 0, 0, 0, 0
    batch, heads, blocks = inputs.block_counts.shape
    return (
        inputs.block_counts.data_ptr(),
        address_of(inputs.block_indices),
        address_of(inputs.pattern_indices),
        address_of(inputs.patterns),
        heads * blocks if batch > 1 else 0,
        blocks if heads > 1 else 0,
    )


def tensors_fields(inputs: Inputs, out: Tensor, lse: Tensor) -> AttnTensors:
    return (
        rows_fields(inputs.q),
        rows_fields(inputs.k),
        rows_fields(inputs.v),
        rows_fields(out),
        lse.data_ptr(),
        address_of(inputs.cu_seqlens_q),
        address_of(inputs.cu_seqlens_kv),
        address_of(inputs.lengths_q),
        address_of(inputs.lengths_kv),
        blocks_fields(inputs),
    )


def why_not_any_kernel(problem: Problem, extra: str = "blocks") -> str | None:
    if problem.device.type != "cuda":
        return "it needs a GPU"
    if reason := why_not_extras(problem, extra):
        return reason
    if problem.dtype not in _DTYPES:
        return f"it takes FP16 and BF16, not {problem.dtype}"
    return native.why_not(problem.device)


class Kernels:
    def __init__(self, name: str, family: int) -> None:
        self.NAME, self.family = name, family  # an NVTEAttnKernels

    def why_not(self, problem: Problem) -> str | None:
        if reason := why_not_any_kernel(problem):
            return reason
        fields = problem_fields(problem, kernels=self.family)
        try:
            core.fused_attn_workspace_size(fields, problem.training)
        except NotSupportedError as refusal:
            return str(refusal)
        return None

    def forward(self, problem: Problem, inputs: Inputs) -> tuple[Tensor, Tensor]:
        q = inputs.q
        out, lse = empty_rows(q, problem.head_dim_v), empty_lse(q)
        fields = problem_fields(problem, inputs, self.family)
        size = core.fused_attn_workspace_size(fields, False)
        memory = q.new_empty(size + ALIGNMENT, dtype=torch.uint8)
        tensors = tensors_fields(inputs, out, lse)
        core.fused_attn_fwd(fields, tensors, aligned_address(memory), size, enter(q.get_device()))
        return out, lse

    def backward(
        self,
        problem: Problem,
        inputs: Inputs,
        out: Tensor,
        lse: Tensor,
        dout: Tensor,
        dlse: Tensor | None = None,
    ) -> Gradients:
        q = inputs.q
        dq, dk, dv = (empty_rows(x, x.shape[-1]) for x in (q, inputs.k, inputs.v))
        fields = problem_fields(problem, inputs, self.family)
        size = core.fused_attn_workspace_size(fields, True)
        memory = q.new_empty(size + ALIGNMENT, dtype=torch.uint8)
        core.fused_attn_bwd(
            fields,
            tensors_fields(inputs, out, lse),
            (rows_fields(dout), rows_fields(dq), rows_fields(dk), rows_fields(dv)),
            address_of(dlse),
            aligned_address(memory),
            size,
            enter(q.get_device()),
        )
        return Gradients(dq, dk, dv)


SM90, SM120 = Kernels("sm90", 1), Kernels("sm120", 2)
