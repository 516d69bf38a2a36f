"""Casts, GEMMs and norms, each run by the back end that is chosen for the device."""

from transformer_engine.pytorch.quant.casts import dequantize, quantize, quantize_into
from transformer_engine.pytorch.quant.gemms import gemm, gemm_into, plain_gemm_into
from transformer_engine.pytorch.quant.interface import (
    HIGH_PRECISION_DTYPES,
    NO_FUSION,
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
from transformer_engine.pytorch.quant.routes import route_for, with_device_layout
from transformer_engine.pytorch.quant.weight_only import weight_only_gemm_into

__all__ = [
    "HIGH_PRECISION_DTYPES",
    "NO_FUSION",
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
    "plain_gemm_into",
    "quantize",
    "quantize_into",
    "route_for",
    "weight_only_gemm_into",
    "with_device_layout",
]
