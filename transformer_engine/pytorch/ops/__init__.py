"""Layers built from small operations."""

from transformer_engine.pytorch.ops.activation import (
    GEGLU,
    GELU,
    GLU,
    QGEGLU,
    QGELU,
    ClampedSwiGLU,
    ReGLU,
    ReLU,
    SiLU,
    SReGLU,
    SReLU,
    SwiGLU,
)
from transformer_engine.pytorch.ops.basic import (
    AddExtraInput,
    ConstantScale,
    Dropout,
    Identity,
    L2Normalization,
    MakeExtraOutput,
    Reshape,
)
from transformer_engine.pytorch.ops.linear import BasicLinear, Bias, Linear
from transformer_engine.pytorch.ops.norm import LayerNorm, RMSNorm
from transformer_engine.pytorch.ops.op import FusibleOperation
from transformer_engine.pytorch.ops.quantize import Quantize
from transformer_engine.pytorch.ops.sequential import Sequential

__all__ = [
    "GEGLU",
    "GELU",
    "GLU",
    "QGEGLU",
    "QGELU",
    "AddExtraInput",
    "BasicLinear",
    "Bias",
    "ClampedSwiGLU",
    "ConstantScale",
    "Dropout",
    "FusibleOperation",
    "Identity",
    "L2Normalization",
    "LayerNorm",
    "Linear",
    "MakeExtraOutput",
    "Quantize",
    "RMSNorm",
    "ReGLU",
    "ReLU",
    "Reshape",
    "SReGLU",
    "SReLU",
    "Sequential",
    "SiLU",
    "SwiGLU",
]
