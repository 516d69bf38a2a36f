"""The activations, and the gradients of their inputs."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from transformer_engine.common.activations import Activation


def _function(x: Tensor, activation: Activation) -> Tensor:
    name, alpha = activation.function, activation.alpha
    if name == "gelu":
        return functional.gelu(x, approximate="tanh")
    if name == "swish":
        return functional.silu(x) if alpha == 1 else x * torch.sigmoid(alpha * x)
    if name == "sigmoid":
        return torch.sigmoid(x)
    return x.relu() if name == "relu" else x.relu().square()


def _slope(x: Tensor, activation: Activation) -> Tensor:
    name, ones = activation.function, torch.ones_like(x)
    slope: Tensor
    if name == "gelu":
        slope = torch.ops.aten.gelu_backward(ones, x, approximate="tanh")
    elif name == "swish":
        slope = torch.ops.aten.silu_backward(ones, activation.alpha * x)
    elif name == "sigmoid":
        slope = torch.ops.aten.sigmoid_backward(ones, torch.sigmoid(x))
    else:
        slope = (ones if name == "relu" else 2 * x).masked_fill(x <= 0, 0)
    return slope


def _halves(x: Tensor, activation: Activation) -> tuple[Tensor, Tensor]:
    """The gate, and what multiplies its activation."""
    gate, up = torch.unflatten(x, -1, (2, x.shape[-1] // 2)).unbind(-2)
    if activation.limit:
        gate, up = gate.clamp(max=activation.limit), up.clamp(-activation.limit, activation.limit)
    return gate, up + activation.offset if activation.offset else up


def apply(x: Tensor, activation: Activation) -> Tensor:
    """Applies the activation along the last axis, in x's dtype. It is differentiable."""
    if not activation.gated:
        return _function(x, activation)
    gate, up = _halves(x, activation)
    return _function(gate, activation) * up


def gradient(dy: Tensor, x: Tensor, activation: Activation) -> Tensor:
    if not activation.gated:
        return dy * _slope(x, activation)
    gate, up = _halves(x, activation)
    dx = torch.cat((_slope(gate, activation) * dy * up, dy * _function(gate, activation)), dim=-1)
    if activation.limit:
        half = gate.shape[-1]
        dx *= ~(torch.cat((x[..., :half], x[..., half:].abs()), dim=-1) > activation.limit)
    return dx
