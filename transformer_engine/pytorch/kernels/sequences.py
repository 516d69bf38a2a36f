"""Runs a function made of casts and products with as little Python as possible.

Unless a layer is large, the host cannot describe and allocate its operands as fast as a GPU
computes them. So a function that comes again with the same shapes is recorded, and from then on is
one call of the core.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from transformer_engine.pytorch.backends import native
from transformer_engine.pytorch.backends.native.products import uses_cublaslt
from transformer_engine.pytorch.backends.native.recording import Recording
from transformer_engine.pytorch.kernels import casts, products
from transformer_engine.pytorch.kernels.operators import is_traced
from transformer_engine.pytorch.kernels.routes import backend_for

_MAX_REMEMBERED = 4096
_recordings: dict[Hashable, Recording | None] = {}  # None: seen once


class Kernels:
    """All that such a function may call, which it takes as its first argument."""

    quantize = staticmethod(casts.quantize)
    gemm = staticmethod(products.gemm)


def _can_record(first: Tensor, tensors: Sequence[Tensor | None]) -> bool:
    if any(is_traced(tensor) or tensor.is_neg() for tensor in tensors if tensor is not None):
        return False
    return backend_for(first.device).NAME == native.NAME and uses_cublaslt(first.device)


def run_sequence(
    function: Callable[..., Sequence[Any]],
    tensors: Sequence[Tensor | None],
    settings: tuple[Hashable, ...],
) -> Sequence[Any]:
    """function(Kernels, *tensors, *settings), for tensors on one device; the first is not None."""
    first = tensors[0]
    assert first is not None
    if is_traced(first):
        return function(Kernels, *tensors, *settings)

    # Bytes are those of an earlier cast, whose shapes follow from the other arguments.
    forms = [
        t
        if t is None
        else t.dtype is torch.uint8 or (type(t), t.shape, t.stride(), t.dtype, t.is_neg())
        for t in tensors
    ]
    key = (function, settings, first.device, *forms)
    recording = _recordings.get(key)
    if recording is not None:
        return recording(tensors)

    # Only what has run the usual way, with all its checks, is recorded.
    results = function(Kernels, *tensors, *settings)
    if key in _recordings:
        _recordings[key] = Recording(lambda *t: function(*t, *settings), tensors, first.device)
    elif _can_record(first, tensors):
        if len(_recordings) >= _MAX_REMEMBERED:
            _recordings.clear()
        _recordings[key] = None
    return results


def forget_recordings() -> None:
    _recordings.clear()
