"""Layers built from small operations."""

from transformer_engine.pytorch.ops.basic import (
    AddExtraInput,
    ConstantScale,
    Dropout,
    Identity,
    L2Normalization,
    MakeExtraOutput,
    Reshape,
)
from transformer_engine.pytorch.ops.op import FusibleOperation
from transformer_engine.pytorch.ops.sequential import Sequential

__all__ = [
    "AddExtraInput",
    "ConstantScale",
    "Dropout",
    "FusibleOperation",
    "Identity",
    "L2Normalization",
    "MakeExtraOutput",
    "Reshape",
    "Sequential",
]
