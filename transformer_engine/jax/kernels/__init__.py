"""Casts, GEMMs and attention on whole arrays, on any platform and under any sharding."""

from transformer_engine.jax.kernels.attention import attention_backward, attention_forward
from transformer_engine.jax.kernels.casts import dequantize, quantize
from transformer_engine.jax.kernels.copies import Copy, Side, shape_of, side_of, tile_of
from transformer_engine.jax.kernels.gemms import gemm
from transformer_engine.jax.kernels.routes import with_device_layout

__all__ = [
    "Copy",
    "Side",
    "attention_backward",
    "attention_forward",
    "dequantize",
    "gemm",
    "quantize",
    "shape_of",
    "side_of",
    "tile_of",
    "with_device_layout",
]
