"""The forward pass of attention with the rounding of the quantized kernels, on any device."""

from __future__ import annotations

from torch import Tensor

from transformer_engine.pytorch.attention.backends.isolation import isolate_forward
from transformer_engine.pytorch.attention.backends.reference import attention
from transformer_engine.pytorch.attention.backends.reference.quantized.fp8 import Fp8Scores
from transformer_engine.pytorch.attention.backends.reference.quantized.nvfp4 import Nvfp4Scores
from transformer_engine.pytorch.attention.interface import Inputs, Problem

NAME = attention.NAME


def why_not(problem: Problem) -> str | None:
    return None


@isolate_forward
def forward(problem: Problem, inputs: Inputs) -> tuple[Tensor, Tensor]:
    kind = Fp8Scores if problem.quantization == "fp8" else Nvfp4Scores
    return attention.attend(kind(problem, inputs))
