"""Checks for tensor arguments. In a shape, a name stands for any size."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from transformer_engine.pytorch.tensor import QuantizedTensor

Shape = Sequence[int | str]


def check_tensor(name: str, value: object) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")
    return value


def check_shape(name: str, value: Tensor, shape: Shape, device: torch.device | None = None) -> None:
    check_tensor(name, value)
    if value.dim() != len(shape) or any(
        not isinstance(expected, str) and size != expected
        for size, expected in zip(value.shape, shape, strict=True)
    ):
        raise ValueError(
            f"{name} has shape {list(value.shape)}; expected [{', '.join(map(str, shape))}]"
        )
    if device is not None and value.device != device:
        raise ValueError(f"{name} is on {value.device}; expected {device}")


def check_integers(
    name: str, value: Tensor, shape: Shape, device: torch.device | None = None
) -> None:
    check_shape(name, value, shape, device)
    if value.is_floating_point() or value.is_complex() or value.dtype == torch.bool:
        raise TypeError(f"{name} has dtype {value.dtype}; expected integers")


def check_floats(
    name: str, value: Tensor, shape: Shape, device: torch.device | None = None
) -> Tensor:
    """Returns `value`, dequantized if need be."""
    check_shape(name, value, shape, device)
    if not value.is_floating_point() or value.dtype.itemsize < 2:
        raise TypeError(f"{name} has dtype {value.dtype}; expected a float type of 16 bits or more")
    return value.dequantize() if isinstance(value, QuantizedTensor) else value
