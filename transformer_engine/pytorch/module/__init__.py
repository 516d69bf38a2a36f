"""Layers."""

from transformer_engine.pytorch.module.linear import Linear

__all__ = ["Linear"]
