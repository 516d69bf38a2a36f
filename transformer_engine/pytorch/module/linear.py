"""te.Linear."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from transformer_engine.common.arguments import check_count, refuse
from transformer_engine.pytorch.functional.linear import linear
from transformer_engine.pytorch.module.base import (
    TransformerEngineBaseModule,
    output_dtype,
    resolve_device,
    resolve_dtype,
)
from transformer_engine.pytorch.tensor import QuantizedTensor

DEFAULT_INIT_STD = 0.023


class Linear(TransformerEngineBaseModule):
    """y = x W^T + b, quantized forward and backward when called under `autocast`.

    Args:
        in_features, out_features: any sizes; padding stays inside the layer.
        init_method: fills the [out_features, in_features] weight in place. By default it is drawn
            from N(0, 0.023^2). The bias starts at zero.
        get_rng_state_tracker, rng_tracker_name: the weight is drawn inside the tracker's `fork`.
        bias: with False, `.bias` is an empty tensor and not part of the state dict.
        return_bias: return (x W^T, bias) and leave the sum to the caller.
        params_dtype: PyTorch's default dtype if None.
        device: the GPU if there is one, else the CPU, if None.

    The other arguments are refused unless they are at their defaults.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        sequence_parallel: bool = False,
        fuse_wgrad_accumulation: bool = False,
        tp_group: object = None,
        tp_size: int = 1,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        rng_tracker_name: str | None = None,
        init_method: Callable[[Tensor], object] | None = None,
        bias: bool = True,
        return_bias: bool = False,
        params_dtype: torch.dtype | None = None,
        parallel_mode: str | None = None,
        parameters_split: object = None,
        device: torch.device | str | int | None = None,
        ub_overlap_ag: bool = False,
        ub_overlap_rs: bool = False,
        ub_overlap_rs_dgrad: bool = False,
        ub_bulk_dgrad: bool = False,
        ub_bulk_wgrad: bool = False,
        ub_name: str | None = None,
        delay_wgrad_compute: bool = False,
        symmetric_ar_type: str | None = None,
        save_original_input: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(name)
        refuse(
            "Linear",
            sequence_parallel=(sequence_parallel, False),
            fuse_wgrad_accumulation=(fuse_wgrad_accumulation, False),
            tp_group=(tp_group, None),
            tp_size=(tp_size, 1),
            parallel_mode=(parallel_mode, None),
            parameters_split=(parameters_split, None),
            ub_overlap_ag=(ub_overlap_ag, False),
            ub_overlap_rs=(ub_overlap_rs, False),
            ub_overlap_rs_dgrad=(ub_overlap_rs_dgrad, False),
            ub_bulk_dgrad=(ub_bulk_dgrad, False),
            ub_bulk_wgrad=(ub_bulk_wgrad, False),
            ub_name=(ub_name, None),
            delay_wgrad_compute=(delay_wgrad_compute, False),
            symmetric_ar_type=(symmetric_ar_type, None),
            save_original_input=(save_original_input, False),
        )
        if init_method is not None and not callable(init_method):
            raise TypeError(f"init_method must be callable, not {init_method!r}")
        self.in_features = check_count("in_features", in_features)
        self.out_features = check_count("out_features", out_features)
        self.use_bias, self.return_bias = bool(bias), return_bias
        self.init_method = init_method
        self.get_rng_state_tracker, self.rng_tracker_name = get_rng_state_tracker, rng_tracker_name

        dtype, device = resolve_dtype(params_dtype), resolve_device(device)
        weight = torch.empty(self.out_features, self.in_features, dtype=dtype, device=device)
        self.weight = torch.nn.Parameter(weight)
        self.bias: Tensor
        if bias:
            self.bias = torch.nn.Parameter(weight.new_empty(self.out_features))
        else:
            self.bias = weight.new_empty(0)
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        fork: Any = contextlib.nullcontext()
        if self.get_rng_state_tracker is not None:
            names = () if self.rng_tracker_name is None else (self.rng_tracker_name,)
            fork = self.get_rng_state_tracker().fork(*names)
        with fork:
            if self.init_method is None:
                self.weight.normal_(0, DEFAULT_INIT_STD)
            else:
                self.init_method(self.weight)
        self.bias.zero_()

    def forward(
        self,
        inp: Tensor,
        is_first_microbatch: bool | None = None,
        fp8_output: bool = False,
        fp8_grad: bool = False,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """`inp` is [..., in_features]. The weight is cast anew whatever `is_first_microbatch`."""
        if fp8_output or fp8_grad:
            refuse("Linear", fp8_output=(fp8_output, False), fp8_grad=(fp8_grad, False))
        if not isinstance(inp, Tensor):
            raise TypeError(f"inp must be a tensor, not {type(inp).__name__}")
        weight = self.weight
        if inp.dim() == 0 or inp.shape[-1] != weight.shape[1]:
            raise ValueError(
                f"inp has shape {list(inp.shape)}; its last dimension must be "
                f"in_features={weight.shape[1]}"
            )
        plan = self.current_plan()
        dtype = output_dtype(inp, weight, plan is not None)
        if isinstance(inp, QuantizedTensor):
            inp = inp.dequantize()
        bias: Tensor | None = self.bias
        if bias is not None and not self.use_bias and bias.numel() == 0:
            bias = None
        if not self.return_bias:
            return linear(inp, weight, bias, plan, dtype)
        y = linear(inp, weight, None, plan, dtype)
        return y, y.new_empty(0) if bias is None else bias.to(y.dtype)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.use_bias}"
        )
