"""The log-sum-exp's gradient, for kernels that take only the output's."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from transformer_engine.pytorch.attention.backends.interface import Gradients, Inputs, Problem

_Backward = Callable[[Problem, Inputs, Tensor, Tensor, Tensor], Gradients]


def with_lse_gradient(
    backward: _Backward,
    problem: Problem,
    inputs: Inputs,
    out: Tensor,
    lse: Tensor,
    dout: Tensor,
    dlse: Tensor | None,
) -> Gradients:
    """Runs `backward` for dout, and once more if there is a dlse.

    A kernel takes the scores' gradient to be p (dout v^T - dout . out). With v = 0 and
    dout . out = -dlse that is p dlse, which is the log-sum-exp's share.
    """
    gradients = backward(problem, inputs, out, lse, dout)
    if dlse is None:
        return gradients
    out, dout = torch.zeros_like(out), torch.zeros_like(out)
    out[..., 0], dout[..., 0] = -1, dlse.mT
    share = backward(problem, inputs._replace(v=torch.zeros_like(inputs.v)), out, lse, dout)
    return Gradients(gradients.dq.add_(share.dq), gradients.dk.add_(share.dk), gradients.dv)
