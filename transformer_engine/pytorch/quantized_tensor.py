"""The base classes of `tensor`, under the other name by which clients import them."""

from transformer_engine.pytorch.tensor import QuantizedTensor, QuantizedTensorStorage, Quantizer

__all__ = ["QuantizedTensor", "QuantizedTensorStorage", "Quantizer"]
