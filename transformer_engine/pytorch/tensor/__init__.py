"""Quantizers and the tensors they make."""

import torch

from transformer_engine.pytorch.tensor.mxfp8_tensor import (
    MXFP8Quantizer,
    MXFP8Tensor,
    MXFP8TensorStorage,
)
from transformer_engine.pytorch.tensor.nvfp4_tensor import (
    NVFP4Quantizer,
    NVFP4Tensor,
    NVFP4TensorStorage,
)
from transformer_engine.pytorch.tensor.quantized_tensor import QuantizedTensor, rebuild
from transformer_engine.pytorch.tensor.quantizer import Quantizer
from transformer_engine.pytorch.tensor.storage import QuantizedTensorStorage

__all__ = [
    "MXFP8Quantizer",
    "MXFP8Tensor",
    "MXFP8TensorStorage",
    "NVFP4Quantizer",
    "NVFP4Tensor",
    "NVFP4TensorStorage",
    "QuantizedTensor",
    "QuantizedTensorStorage",
    "Quantizer",
]

torch.serialization.add_safe_globals([rebuild, MXFP8Tensor, NVFP4Tensor])
