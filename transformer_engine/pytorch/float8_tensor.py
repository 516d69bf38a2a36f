"""Float8Tensor, under the older name by which clients import it."""

from transformer_engine.pytorch.tensor import Float8Tensor

__all__ = ["Float8Tensor"]
