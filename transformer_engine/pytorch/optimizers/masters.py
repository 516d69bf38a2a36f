"""Moves values between parameters and the FP32 tensors that an optimizer computes with."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from transformer_engine.pytorch.quant.delayed.amax_history import spans_ranks
from transformer_engine.pytorch.tensor import QuantizedTensor

# 2^16 divided by the golden ratio. Its multiples cover the 16 bits that BF16 drops evenly.
_DITHER_STRIDE = 40503


def local(tensor: Tensor) -> Tensor:
    """This rank's part of a DTensor, or any other tensor itself."""
    return getattr(tensor, "_local_tensor", tensor)


def first_master(param: Tensor) -> Tensor:
    """A new FP32 copy of a parameter, from its preserved initial value if that still holds."""
    if not isinstance(param, QuantizedTensor):
        return param.detach().to(torch.float32, copy=True).contiguous()
    values = param.dequantize(dtype=torch.float32).detach()
    initial: Tensor | None = getattr(param, "get_high_precision_init_val", lambda: None)()
    if initial is None or initial.shape != param.shape:
        return values
    # Starting from it after the weight was overwritten would throw the new values away.
    initial = initial.to(param.device, torch.float32, copy=True)
    recast = param.detach().clone().quantize_(initial)  # type: ignore[attr-defined]
    if torch.equal(recast.dequantize(dtype=torch.float32), values):
        return initial
    if spans_ranks(None):
        raise RuntimeError(
            "a quantized weight no longer holds its preserved initial value, as when DDP copies "
            "another rank's over it. That rank would start from its own, and the replicas would "
            "drift apart. Build the model under one seed on all ranks, or call "
            "clear_high_precision_init_val() on all of them before the first step"
        )
    return values


def write(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copies each source to its target, unless they are one, with a launch per pair of dtypes."""
    lists: dict[object, tuple[list[Tensor], list[Tensor]]] = defaultdict(lambda: ([], []))
    for target, source in zip(targets, sources, strict=True):
        if target is source:
            continue
        if isinstance(target, QuantizedTensor):
            target.quantize_(source)
            continue
        if hasattr(target, "placements"):  # a DTensor, which has no `_foreach_copy_`
            if target.placements != getattr(source, "placements", None):
                target.copy_(source)
                continue
            target, source = local(target), local(source)
        into, out_of = lists[target.dtype, source.dtype]
        into.append(target)
        out_of.append(source)
    for into, out_of in lists.values():
        torch._foreach_copy_(into, out_of)


def as_fp32(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Returns contiguous FP32 tensors, copying only the tensors that are not so already."""
    copies = [
        tensor
        if tensor.dtype == torch.float32 and tensor.is_contiguous()
        else torch.empty_like(tensor, dtype=torch.float32, memory_format=torch.contiguous_format)
        for tensor in tensors
    ]
    write(copies, tensors)
    return copies


def round_stochastically(values: Tensor, target: Tensor, count: int | Tensor) -> None:
    """Rounds FP32 values, which are used up, into a BF16 target.

    Rounding to nearest would undo a decay of 0.999 in every step. The dither depends only on the
    update's `count`, so replicas and resumed runs round alike, and no generator moves.
    """
    bits = local(values).view(torch.int32).add_(count * _DITHER_STRIDE & 0xFFFF)
    local(target).view(torch.int16).copy_(bits.bitwise_right_shift_(16))


def join_remainder(param: Tensor, remainder: Tensor) -> Tensor:
    """The FP32 values whose bits are those of a BF16 parameter plus a signed 16-bit remainder."""
    bits = param.detach().float().contiguous().view(torch.int32)
    # Under a weight that was set to zero, an old negative remainder would wrap around to NaN.
    return bits.add_(remainder.masked_fill(param == 0, 0)).view(torch.float32)


def split_remainder(values: Tensor, param: Tensor, remainder: Tensor) -> None:
    """Inverts `join_remainder`. The parameter is rounded to nearest, with ties away from zero."""
    # A GPU's NaN has all its low bits set, and would round to zero.
    bits = values.masked_fill(values.isnan(), math.nan).view(torch.int32)
    remainder.copy_(bits)
    param.copy_(bits.sub_(remainder).view(torch.float32))
