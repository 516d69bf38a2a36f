"""What every layer shares: its plan, its checks and its extra state."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from transformer_engine.common.plan import LinearPlan
from transformer_engine.pytorch.kernels import WIDE_DTYPES
from transformer_engine.pytorch.quantization import default_device
from transformer_engine.pytorch.state.checkpoints import pin_checkpoints
from transformer_engine.pytorch.state.current import STATE


def resolve_device(device: torch.device | str | int | None) -> torch.device:
    """None means PyTorch's default device if one was set, else the GPU if any, else the CPU."""
    if device is None:
        chosen = torch.get_default_device()
        return default_device() if chosen.type == "cpu" else chosen
    try:
        resolved = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise ValueError(f"device is {device!r}, which is not a device: {error}") from None
    if resolved.type == "cuda" and (resolved.index or 0) >= torch.cuda.device_count():
        raise ValueError(
            f"device is {device!r}, but PyTorch sees {torch.cuda.device_count()} GPU(s); "
            "leave device out to use the CPU where there is none"
        )
    return resolved


def resolve_dtype(params_dtype: torch.dtype | None) -> torch.dtype:
    dtype = torch.get_default_dtype() if params_dtype is None else params_dtype
    if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point or dtype.itemsize < 2:
        raise TypeError(f"params_dtype is {dtype!r}; expected a float type of 16 bits or more")
    return dtype


def output_dtype(inp: Tensor, weight: Tensor, quantized: bool) -> torch.dtype:
    """The dtype that torch.autocast asks for, else the input's. Checks that the two can meet."""
    device, dtype = inp.device, inp.dtype
    if device != weight.device:
        raise ValueError(f"inp is on {device} but the layer's weight is on {weight.device}")
    if not dtype.is_floating_point or (quantized and dtype not in WIDE_DTYPES):
        raise TypeError(f"inp has dtype {dtype}; expected float32, float16 or bfloat16")
    if quantized and weight.dtype not in WIDE_DTYPES:
        raise TypeError(f"weight has dtype {weight.dtype}; expected float32, float16 or bfloat16")
    if not inp.is_meta and torch.is_autocast_enabled(kind := device.type):
        return torch.get_autocast_dtype(kind)
    if dtype != weight.dtype:
        raise TypeError(
            f"inp has dtype {dtype} but the layer's weight has {weight.dtype}; convert one of "
            "them, or call the layer under torch.autocast"
        )
    return dtype


class TransformerEngineBaseModule(torch.nn.Module):
    """The base of the layers that follow autocast."""

    def __init__(self, name: str | None = None) -> None:
        super().__init__()
        self.name = name

    def current_plan(self) -> LinearPlan | None:
        """The plan for the forward pass that is starting, or None for high precision."""
        pin_checkpoints()
        return STATE.plan()

    def get_extra_state(self) -> Tensor:
        """Empty: block scaling carries nothing from one step to the next."""
        return torch.empty(0, dtype=torch.uint8, device="cpu")

    def set_extra_state(self, state: Any) -> None:
        if state is not None and not (isinstance(state, Tensor) and state.numel() == 0):
            raise ValueError(
                "_extra_state is not empty: it holds Transformer Engine's pickled delayed-scaling "
                "state, which is not loaded. Delete the `_extra_state` keys to load the weights."
            )

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        # The state dicts of PyTorch's own layers have no such key. This dict is PyTorch's copy.
        state_dict.setdefault(f"{prefix}_extra_state", None)
        super()._load_from_state_dict(state_dict, prefix, *rest)
