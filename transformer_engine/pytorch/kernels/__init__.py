"""Casts and products as PyTorch sees them: operators, and the choice of back end."""

from transformer_engine.pytorch.backends.interface import (
    NO_FUSION,
    WIDE_DTYPES,
    Delayed,
    Epilogue,
    Fusion,
    Norm,
    Operand,
    Quantized,
    check_operand,
    empty_operand,
)
from transformer_engine.pytorch.kernels.casts import dequantize, quantize, quantize_into
from transformer_engine.pytorch.kernels.norms import norm_backward, norm_of
from transformer_engine.pytorch.kernels.operators import is_traced
from transformer_engine.pytorch.kernels.products import gemm, gemm_into, plain_gemm_into
from transformer_engine.pytorch.kernels.routes import place, route_for
from transformer_engine.pytorch.kernels.sequences import Kernels, run_sequence
from transformer_engine.pytorch.kernels.weight_only import weight_only_gemm_into

__all__ = [
    "NO_FUSION",
    "WIDE_DTYPES",
    "Delayed",
    "Epilogue",
    "Fusion",
    "Kernels",
    "Norm",
    "Operand",
    "Quantized",
    "check_operand",
    "dequantize",
    "empty_operand",
    "gemm",
    "gemm_into",
    "is_traced",
    "norm_backward",
    "norm_of",
    "place",
    "plain_gemm_into",
    "quantize",
    "quantize_into",
    "route_for",
    "run_sequence",
    "weight_only_gemm_into",
]
