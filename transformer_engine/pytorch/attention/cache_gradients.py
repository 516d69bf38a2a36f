"""Makes a backward pass through attention with a KV cache raise.

The cache is overwritten in place, and keeps no graph of the earlier steps. Without the error, the
weights of queries, keys and values would get no gradient while all others get theirs.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from transformer_engine.pytorch.runtime.operators import define


def _raise(dout: Tensor, shape: list[int]) -> Tensor:
    raise NotImplementedError(
        "attention with inference_params has no gradient; leave inference_params out to train"
    )


# An operator, because the compiler traces the backward pass even if it never runs.
_REFUSE = define(
    "refuse_cache_gradient(Tensor dout, SymInt[] shape) -> Tensor",
    _raise,
    lambda dout, shape: dout.new_empty(shape),
)


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, out: Tensor, *inputs: Tensor) -> Tensor:
        ctx.shapes = [x.shape for x in inputs]
        return out.clone()

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        return None, *[_REFUSE(dout, shape) for shape in ctx.shapes]


def refuse_gradients(out: Tensor, *inputs: Tensor | None) -> Tensor:
    """Joins `out`, computed without gradients, to its inputs' graph by a node that raises."""
    learned = [x for x in inputs if x is not None and x.requires_grad]
    if not (learned and torch.is_grad_enabled()):
        return out
    joined: Tensor = _NoGradient.apply(out, *learned)
    return joined
