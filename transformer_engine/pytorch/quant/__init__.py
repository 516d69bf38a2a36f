"""Casts, GEMMs and norms, each run by the back end that is chosen for the device."""

from transformer_engine.pytorch.quant.casts import dequantize, quantize, quantize_into
from transformer_engine.pytorch.quant.gemms import gemm, gemm_into, plain_gemm_into
from transformer_engine.pytorch.quant.interface import (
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
from transformer_engine.pytorch.quant.norms import norm_backward, norm_of
from transformer_engine.pytorch.quant.routes import place, route_for
from transformer_engine.pytorch.quant.weight_only import weight_only_gemm_into

__all__ = [
    "NO_FUSION",
    "WIDE_DTYPES",
    "Delayed",
    "Epilogue",
    "Fusion",
    "Norm",
    "Operand",
    "Quantized",
    "check_operand",
    "dequantize",
    "empty_operand",
    "gemm",
    "gemm_into",
    "norm_backward",
    "norm_of",
    "place",
    "plain_gemm_into",
    "quantize",
    "quantize_into",
    "route_for",
    "weight_only_gemm_into",
]
