"""What a module says about each of its weights, and what forward leaves for backward."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from transformer_engine.common.plan import LinearPlan
from transformer_engine.pytorch.linear.main_grad import Accumulation, Handle
from transformer_engine.pytorch.parallel.sharding import Sharding
from transformer_engine.pytorch.quant import Delayed, Quantized
from transformer_engine.pytorch.quant.delayed.state import DelayedState


class WeightArgs(NamedTuple):
    """A weight and its bias, with the weight's copies, its scales and its gradient's target."""

    weight: Tensor
    bias: Tensor | None = None
    copies: Quantized | None = None  # of the weight, if it need not be cast
    is_quantized: bool = False  # the copies are all there is of the weight
    scaling: DelayedState | None = None
    gemm_index: int = 0  # among the GEMMs that `scaling` serves
    delayed: Delayed | None = None  # x's entry of the scales for this pass; the next entry is w's
    accumulation: Accumulation | Handle | None = None  # if dw goes to weight.main_grad
    save_input: bool = False  # save x itself for backward, and cast it again there
    sharding: Sharding | None = None  # if other ranks hold the rest of this GEMM
    observer: Callable[[Tensor, Tensor], Tensor] | None = None  # a hook: takes x and y, returns y

    def bias_as(self, dtype: torch.dtype) -> Tensor | None:
        """The bias as a GEMM reads it."""
        bias = self.bias
        if bias is None or (bias.dtype == dtype and bias.is_contiguous()):
            return bias
        return bias.to(dtype).contiguous()


class BackwardInfo(NamedTuple):
    """What one weight's backward pass needs besides the saved tensors.

    It holds no copy of the weight, which would outlive a checkpoint's first pass.
    """

    plan: LinearPlan | None
    # The dtype of each gradient, or None if the gradient is not needed.
    dx: torch.dtype | None
    dw: torch.dtype | None
    dbias: torch.dtype | None
    scaling: DelayedState | None = None
    gemm_index: int = 0
    main_grad_of: Any = None  # the weight, if its gradient goes to its main_grad
    accumulation: Any = None
    sharding: Sharding | None = None


def backward_info(
    args: WeightArgs, plan: LinearPlan | None, dx: torch.dtype | None, dw: bool, dbias: bool
) -> BackwardInfo:
    return BackwardInfo(
        plan,
        dx,
        args.weight.dtype if dw else None,
        args.bias.dtype if dbias and args.bias is not None else None,
        None if args.delayed is None else args.scaling,
        args.gemm_index,
        args.weight if dw and args.accumulation is not None else None,
        args.accumulation,
        args.sharding,
    )
