"""LayerNorm and RMSNorm where no cast follows, which PyTorch's own kernels serve."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional


class Normalization(NamedTuple):
    """A norm over the last gamma.dim() axes."""

    gamma: Tensor
    beta: Tensor | None
    epsilon: float
    centred: bool  # LayerNorm; RMSNorm subtracts no mean
    zero_centered_gamma: bool = False


def normalize(x: Tensor, norm: Normalization, dtype: torch.dtype) -> Tensor:
    gamma, beta, epsilon, centred, zero_centered = norm
    # In 16 bits, gamma + 1 would lose the small values that zero-centring exists to keep.
    if zero_centered or gamma.dtype != x.dtype or (beta is not None and beta.dtype != x.dtype):
        compute = torch.promote_types(x.dtype, torch.float32)
        x, gamma, beta = (
            x.to(compute),
            gamma.to(compute),
            None if beta is None else beta.to(compute),
        )
    if zero_centered:
        gamma = gamma + 1
    if centred:
        return functional.layer_norm(x, gamma.shape, gamma, beta, epsilon).to(dtype)
    y = functional.rms_norm(x, gamma.shape, gamma, epsilon)
    return (y if beta is None else y + beta).to(dtype)
