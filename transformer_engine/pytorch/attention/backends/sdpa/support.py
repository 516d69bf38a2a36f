"""What PyTorch says that its GPU kernels can do."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch.backends.cuda import SDPAParams

from transformer_engine.pytorch.attention.backends.interface import Problem


def why_not_by_pytorch(can_use: Callable[[SDPAParams], bool], problem: Problem) -> str | None:
    """Asks about a small call with the problem's device, dtype and head sizes."""
    q, k, v = (
        torch.empty(
            (1, 1, 128, width),
            dtype=problem.dtype,
            device=problem.device,
            requires_grad=problem.training,
        )
        for width in (problem.head_dim, problem.head_dim, problem.head_dim_v)
    )
    with torch.set_grad_enabled(problem.training):
        usable = can_use(SDPAParams(q, k, v, None, problem.dropout, False, False))
    # The public function pads other widths before it calls a kernel.
    if usable and problem.head_dim % 8 == 0 and problem.head_dim_v % 8 == 0:
        return None
    return (
        f"PyTorch does not offer it for {problem.dtype} and head sizes {problem.head_dim} and "
        f"{problem.head_dim_v} on {problem.device}"
    )
