"""The PyTorch front end."""

from transformer_engine.common.library import DType
from transformer_engine.pytorch import (
    attention,
    cpp_extensions,
    distributed,
    fp8,
    ops,
    permutation,
    quantized_tensor,
    router,
)
from transformer_engine.pytorch.attention import (
    DotProductAttention,
    InferenceParams,
    RotaryPositionEmbedding,
)
from transformer_engine.pytorch.distributed import checkpoint
from transformer_engine.pytorch.module import Linear
from transformer_engine.pytorch.module.padding import Fp8Padding, Fp8Unpadding
from transformer_engine.pytorch.permutation import (
    moe_permute,
    moe_permute_with_probs,
    moe_sort_chunks_by_index,
    moe_sort_chunks_by_index_with_probs,
    moe_unpermute,
)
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
from transformer_engine.pytorch.rng_tracker import CudaRNGStatesTracker
from transformer_engine.pytorch.router import (
    fused_compute_score_for_moe_aux_loss,
    fused_moe_aux_loss,
    fused_topk_with_score_function,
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
    "CudaRNGStatesTracker",
    "DType",
    "DotProductAttention",
    "Fp8Padding",
    "Fp8Unpadding",
    "InferenceParams",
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
    "RotaryPositionEmbedding",
    "attention",
    "autocast",
    "checkpoint",
    "cpp_extensions",
    "distributed",
    "fp8",
    "fp8_autocast",
    "fused_compute_score_for_moe_aux_loss",
    "fused_moe_aux_loss",
    "fused_topk_with_score_function",
    "get_matmul_precision",
    "is_fp8_available",
    "is_fp8_block_scaling_available",
    "is_mxfp8_available",
    "is_nvfp4_available",
    "moe_permute",
    "moe_permute_with_probs",
    "moe_sort_chunks_by_index",
    "moe_sort_chunks_by_index_with_probs",
    "moe_unpermute",
    "ops",
    "permutation",
    "quantized_tensor",
    "router",
    "set_matmul_precision",
]
