"""The name of Transformer Engine's extension module, from which clients take `DType`."""

from transformer_engine.common.library import DType

__all__ = ["DType"]
