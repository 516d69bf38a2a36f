"""The core's quantized attention kernels: FP8 for SM90, and NVFP4 for SM120."""

from __future__ import annotations

import torch
from torch import Tensor

from transformer_engine.common.library import core
from transformer_engine.common.plan import ATTENTION_QUANTIZATIONS
from transformer_engine.pytorch.attention.backends.interface import (
    Inputs,
    Problem,
    empty_lse,
    empty_rows,
)
from transformer_engine.pytorch.attention.backends.native.attention import (
    problem_fields,
    tensors_fields,
    why_not_any_kernel,
)
from transformer_engine.pytorch.quant.native.fields import enter
from transformer_engine.pytorch.quant.native.gemms import ALIGNMENT, aligned_address


class QuantizedKernels:
    """A back end. It has the name of the 16-bit kernels for the same card."""

    def __init__(self, name: str, family: int, quantizations: tuple[str, ...]) -> None:
        self.NAME = name
        self.family = family  # of NVTEAttnKernels
        self.modes = {mode: ATTENTION_QUANTIZATIONS.index(mode) for mode in quantizations}

    def why_not(self, problem: Problem) -> str | None:
        if problem.quantization not in self.modes:
            return f"it has no {problem.quantization} attention"
        return why_not_any_kernel(problem) or core.quantized_attn_why_not(
            problem_fields(problem, None, self.family),
            self.modes[problem.quantization],
        )

    def forward(self, problem: Problem, inputs: Inputs) -> tuple[Tensor, Tensor]:
        q, mode = inputs.q, self.modes[problem.quantization]
        out, lse = empty_rows(q, problem.head_dim_v), empty_lse(q)
        fields = problem_fields(problem, inputs, self.family)
        size = core.quantized_attn_workspace_size(fields, mode)
        memory = q.new_empty(size + ALIGNMENT, dtype=torch.uint8)
        tensors, stream = tensors_fields(inputs, out, lse), enter(q.get_device())
        core.quantized_attn_fwd(fields, mode, tensors, aligned_address(memory), size, stream)
        return out, lse


FP8 = QuantizedKernels("sm90", 1, ("fp8",))
NVFP4 = QuantizedKernels("sm120", 2, ("nvfp4_qk", "nvfp4_qk_pv"))
