"""Checkpoints for inference servers."""

from transformer_engine.pytorch.serving.exporting import export
from transformer_engine.pytorch.serving.loading import load

__all__ = ["export", "load"]
