"""Runs a function made of casts and products with as little Python as possible.

Unless a layer is large, the host cannot describe and allocate its operands as fast as a GPU
computes them. So a function that comes again with the same shapes is recorded, and from then on is
one call of the core.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from transformer_engine.common.plan import LinearPlan
from transformer_engine.pytorch.linear.recording import BUNDLES, Recording
from transformer_engine.pytorch.linear.recordings import RECORDINGS, has_recordings
from transformer_engine.pytorch.quant import casts, gemms
from transformer_engine.pytorch.quant.interface import Operand
from transformer_engine.pytorch.runtime.operators import is_traced

# The usual types that are no tensors, for which `isinstance` is slow to say so.
_CONSTANTS = frozenset((type(None), bool, float, torch.dtype, LinearPlan))


class Kernels:
    """All that such a function may call, which it takes as its first argument."""

    quantize = staticmethod(casts.quantize)
    gemm = staticmethod(gemms.gemm)
    gemm_into = staticmethod(gemms.gemm_into)

    @staticmethod
    def empty_vector(like: Tensor, size: int, dtype: torch.dtype) -> Tensor:
        return torch.empty(size, dtype=dtype, device=like.device)


def _describe(arguments: Sequence[Any], key: list[object], tensors: list[Tensor]) -> None:
    """Lists the tensors among the arguments, and all that a recording depends on."""
    for argument in arguments:
        kind = type(argument)
        if kind in _CONSTANTS:
            key.append(argument)
        elif kind is Operand:  # its other fields give its tensors' shapes
            key += type(argument.data), argument[3:]
            tensors += argument.tensors()
        elif kind in BUNDLES:
            key.append(kind)
            _describe(argument, key, tensors)
        elif isinstance(argument, Tensor):
            key.append((kind, argument.shape, argument.stride(), argument.dtype, argument.is_neg()))
            tensors.append(argument)
        else:
            key.append(argument)


def _can_record(first: Tensor, tensors: Sequence[Tensor]) -> bool:
    if any(is_traced(tensor) or tensor.is_neg() for tensor in tensors):
        return False
    return has_recordings(first.device)


def run_sequence(function: Callable[..., Sequence[Any]], *arguments: Any) -> Sequence[Any]:
    """function(Kernels, *arguments). The first is a tensor, and all tensors are on its device.

    A tensor that the function writes to must be 16-byte aligned, as a recording assumes.
    """
    first = arguments[0]
    if is_traced(first):
        return function(Kernels, *arguments)

    forms: list[object] = [function, first.device]
    tensors: list[Tensor] = []
    _describe(arguments, forms, tensors)
    key = tuple(forms)
    known = RECORDINGS.by_form.get(key)
    if known:
        return known[None](tensors)

    results = function(Kernels, *arguments)
    if known is not None:
        RECORDINGS.add(known, None, Recording(function, arguments, first.device))
    elif _can_record(first, tensors):
        RECORDINGS.admit(key)
    return results
