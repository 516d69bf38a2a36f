"""The norms, which `Sequential` folds into a linear operation that follows."""

from transformer_engine.pytorch.module import norms
from transformer_engine.pytorch.ops.op import FusibleOperation


class LayerNorm(FusibleOperation, norms.LayerNorm):
    """te.LayerNorm as an operation."""


class RMSNorm(FusibleOperation, norms.RMSNorm):
    """te.RMSNorm as an operation."""
