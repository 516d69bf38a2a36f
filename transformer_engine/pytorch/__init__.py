"""The PyTorch front end."""

from transformer_engine.common.library import DType
from transformer_engine.pytorch import cpp_extensions, distributed, fp8, ops, quantized_tensor
from transformer_engine.pytorch.distributed import checkpoint
from transformer_engine.pytorch.module import Linear
from transformer_engine.pytorch.quantization import (
    autocast,
    fp8_autocast,
    get_matmul_precision,
    is_fp8_available,
    is_fp8_block_scaling_available,
    is_mxfp8_available,
    is_nvfp4_available,
    set_matmul_precision,
)
from transformer_engine.pytorch.tensor import (
    MXFP8Quantizer,
    MXFP8Tensor,
    MXFP8TensorStorage,
    NVFP4Quantizer,
    NVFP4Tensor,
    NVFP4TensorStorage,
    QuantizedTensor,
    QuantizedTensorStorage,
    Quantizer,
)

__all__ = [
    "DType",
    "Linear",
    "MXFP8Quantizer",
    "MXFP8Tensor",
    "MXFP8TensorStorage",
    "NVFP4Quantizer",
    "NVFP4Tensor",
    "NVFP4TensorStorage",
    "QuantizedTensor",
    "QuantizedTensorStorage",
    "Quantizer",
    "autocast",
    "checkpoint",
    "cpp_extensions",
    "distributed",
    "fp8",
    "fp8_autocast",
    "get_matmul_precision",
    "is_fp8_available",
    "is_fp8_block_scaling_available",
    "is_mxfp8_available",
    "is_nvfp4_available",
    "ops",
    "quantized_tensor",
    "set_matmul_precision",
]
