"""The linear operations, and the run of operations that is one call of `linear`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from transformer_engine.common.arguments import check_callable, check_choice, check_count, refuse
from transformer_engine.pytorch.functional.linear import linear
from transformer_engine.pytorch.module.base import (
    materialize,
    output_dtype,
    plain_input,
    resolve_device,
    resolve_dtype,
)
from transformer_engine.pytorch.module.dense import DenseModule
from transformer_engine.pytorch.ops.activation import ActivationOperation
from transformer_engine.pytorch.ops.norm import LayerNorm, RMSNorm
from transformer_engine.pytorch.ops.op import FusibleOperation


def _spans_ranks(group: Any) -> bool:
    """None is all ranks. On one, every tensor-parallel mode is the plain operation."""
    distributed = torch.distributed
    if group is not None:
        return not (hasattr(group, "size") and group.size() == 1)
    is_running = distributed.is_available() and distributed.is_initialized()
    return is_running and distributed.get_world_size() > 1


def _uniform(weight: Tensor) -> None:
    bound = 1 / math.sqrt(max(weight.shape[1], 1))
    weight.uniform_(-bound, bound)


class BasicLinear(FusibleOperation, DenseModule):
    """y = x W^T, quantized under `autocast` as in te.Linear. W starts as torch.nn.Linear's does.

    Args:
        rng_state_tracker_function: the weight is drawn inside the tracker's `fork`.
        accumulate_into_main_grad: add the weight's gradient to `weight.main_grad`.
    """

    weight: Tensor
    bias: Tensor | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        tensor_parallel_mode: str | None = None,
        tensor_parallel_group: object = None,
        sequence_parallel: bool = False,
        rng_state_tracker_function: Callable[[], Any] | None = None,
        accumulate_into_main_grad: bool = False,
        userbuffers_options: object = None,
    ) -> None:
        check_callable("rng_state_tracker_function", rng_state_tracker_function)
        super().__init__(1, None, accumulate_into_main_grad, rng_state_tracker_function)
        owner = type(self).__name__
        check_choice("tensor_parallel_mode", tensor_parallel_mode, (None, "column", "row"))
        if _spans_ranks(tensor_parallel_group):
            refuse(f"{owner} on several ranks", tensor_parallel_mode=(tensor_parallel_mode, None))
        refuse(owner, userbuffers_options=(userbuffers_options, None))
        self.in_features = check_count("in_features", in_features)
        self.out_features = check_count("out_features", out_features)
        shape, device = (self.out_features, self.in_features), resolve_device(device)
        self.add_weight("weight", shape, resolve_dtype(dtype), device, _uniform)
        self.register_parameter("bias", None)
        self.initialize(device)

    def forward(self, input: Tensor) -> Tensor:
        return run_fused(input, None, [(self, self.bias)], None)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}"
        )


class Linear(BasicLinear):
    """`BasicLinear`, whose other arguments it takes, with a bias that starts at zero."""

    def __init__(
        self, in_features: int, out_features: int, *, bias: bool = True, **arguments: Any
    ) -> None:
        super().__init__(in_features, out_features, **arguments)
        if bias:
            self.add_vector("bias", self.out_features, self.weight.dtype, self.weight.device)
            torch.nn.init.zeros_(self.get_parameter("bias"))


class Bias(FusibleOperation):
    """Adds a vector, which starts at zero, along the last dimension."""

    def __init__(
        self,
        size: int,
        *,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        tensor_parallel: bool = False,
        tensor_parallel_group: object = None,
    ) -> None:
        super().__init__()
        if _spans_ranks(tensor_parallel_group):
            refuse("Bias on several ranks", tensor_parallel=(tensor_parallel, False))
        dtype, device = resolve_dtype(dtype), resolve_device(device)
        zeros = torch.zeros(check_count("size", size), dtype=dtype, device=device)
        self.bias = torch.nn.Parameter(zeros)

    def reset_parameters(self) -> None:
        materialize(self)
        torch.nn.init.zeros_(self.bias)

    def forward(self, input: Tensor) -> Tensor:
        x = plain_input(input, tuple(self.bias.shape), "size")
        if not x.is_floating_point():
            raise TypeError(f"input has dtype {x.dtype}; expected a float type")
        return x + self.bias.to(x.dtype)


def run_fused(
    input: Tensor,
    norm: LayerNorm | RMSNorm | None,
    products: Sequence[tuple[BasicLinear, Tensor | None]],
    activation: ActivationOperation | None,
) -> Tensor:
    """[norm] product [activation product], where each product comes with its bias."""
    first = products[0][0]
    plan = first.current_plan()
    x = plain_input(input, (first.weight.shape[1],), "in_features")
    layers = []
    for op, bias in products:
        weight = op.weight
        dtype = output_dtype(x, weight, plan is not None)
        layers.append(op.dense(0, weight, bias, plan))
    if activation is not None:
        activation.check_width(first.weight.shape[0])
    return linear(
        x,
        layers,
        plan,
        dtype,
        None if norm is None else norm.normalization(),
        None if activation is None else activation.activation,
    )
