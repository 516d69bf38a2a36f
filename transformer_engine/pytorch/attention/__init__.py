"""Attention: Transformer Engine's modules and flash-attn's functions, over one function."""

from transformer_engine.pytorch.attention import nvfp4
from transformer_engine.pytorch.attention.backends.routes import (
    attention_backend,
    last_attention_backend,
)
from transformer_engine.pytorch.attention.dot_product_attention import DotProductAttention
from transformer_engine.pytorch.attention.flash import (
    flash_attn_func,
    flash_attn_varlen_func,
    flash_attn_with_kvcache,
)
from transformer_engine.pytorch.attention.function import attention
from transformer_engine.pytorch.attention.huggingface import register_huggingface_attention
from transformer_engine.pytorch.attention.inference import InferenceParams
from transformer_engine.pytorch.attention.multi_head_attention import MultiheadAttention
from transformer_engine.pytorch.attention.rope import RotaryPositionEmbedding, apply_rotary_pos_emb
from transformer_engine.pytorch.attention.sparse.block_lists import BlockLists
from transformer_engine.pytorch.attention.sparse.top_k_blocks import TopKBlocks

__all__ = [
    "BlockLists",
    "DotProductAttention",
    "InferenceParams",
    "MultiheadAttention",
    "RotaryPositionEmbedding",
    "TopKBlocks",
    "apply_rotary_pos_emb",
    "attention",
    "attention_backend",
    "flash_attn_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "last_attention_backend",
    "nvfp4",
    "register_huggingface_attention",
]
