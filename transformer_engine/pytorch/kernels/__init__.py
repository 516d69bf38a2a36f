"""Casts and products as PyTorch sees them: operators, and the choice of back end."""

from transformer_engine.pytorch.backends.interface import (
    WIDE_DTYPES,
    Epilogue,
    Operand,
    Quantized,
    check_operand,
    empty_operand,
)
from transformer_engine.pytorch.kernels.casts import dequantize, quantize
from transformer_engine.pytorch.kernels.products import gemm, gemm_into, plain_gemm_into
from transformer_engine.pytorch.kernels.routes import place, route_for
from transformer_engine.pytorch.kernels.sequences import Kernels, run_sequence

__all__ = [
    "WIDE_DTYPES",
    "Epilogue",
    "Kernels",
    "Operand",
    "Quantized",
    "check_operand",
    "dequantize",
    "empty_operand",
    "gemm",
    "gemm_into",
    "place",
    "plain_gemm_into",
    "quantize",
    "route_for",
    "run_sequence",
]
