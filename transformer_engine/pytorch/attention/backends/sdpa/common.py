"""What the SDPA back ends share: asking PyTorch for support, and the log-sum-exp's gradient."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch.backends.cuda import SDPAParams

from transformer_engine.pytorch.attention.interface import (
    Backward,
    Gradients,
    Inputs,
    Outputs,
    Problem,
)


def why_not_by_pytorch(can_use: Callable[[SDPAParams], bool], problem: Problem) -> str | None:
    """Asks about a small call with the problem's device, dtype and head sizes."""
    like = torch.empty(0, dtype=problem.dtype, device=problem.device)
    widths = problem.head_dim, problem.head_dim, problem.head_dim_v
    q, k, v = (like.new_empty(1, 1, 128, n, requires_grad=problem.training) for n in widths)
    with torch.set_grad_enabled(problem.training):
        usable = can_use(SDPAParams(q, k, v, None, problem.dropout, False, False))
    # The public function pads other widths before it calls a kernel.
    if usable and problem.head_dim % 8 == 0 and problem.head_dim_v % 8 == 0:
        return None
    return (
        f"PyTorch does not offer it for {problem.dtype} and head sizes {problem.head_dim} and "
        f"{problem.head_dim_v} on {problem.device}"
    )


def with_lse_gradient(backward: Backward) -> Backward:
    """Wraps a backward pass that ignores `dlse`, so that it runs a second time if there is one.

    A kernel computes the scores' gradient as p (dout v^T - dout . out). With v = 0 and
    dout . out = -dlse that is p dlse, which is the log-sum-exp's contribution.
    """

    def wrapped(problem: Problem, inputs: Inputs, outputs: Outputs) -> Gradients:
        gradients = backward(problem, inputs, outputs)
        if outputs.dlse is None:
            return gradients
        out, dout = torch.zeros_like(outputs.out), torch.zeros_like(outputs.out)
        out[..., 0], dout[..., 0] = -1, outputs.dlse.mT
        inputs = inputs._replace(v=torch.zeros_like(inputs.v))
        share = backward(problem, inputs, Outputs(out, outputs.lse, dout))
        return Gradients(gradients.dq.add_(share.dq), gradients.dk.add_(share.dk), gradients.dv)

    return wrapped
