"""quantize and dequantize."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from transformer_engine.common.activations import Activation
from transformer_engine.common.spec import CastSpec, check_extents
from transformer_engine.pytorch.quant import operators
from transformer_engine.pytorch.quant.delayed.state import resolve_scale_handle
from transformer_engine.pytorch.quant.interface import (
    NO_FUSION,
    Delayed,
    Fusion,
    Norm,
    Operand,
    Quantized,
    Share,
    draw_seed,
    empty_copies,
)
from transformer_engine.pytorch.quant.reference.scale_search import stored_amax
from transformer_engine.pytorch.quant.routes import backend_for
from transformer_engine.pytorch.runtime.operators import define, is_traced

# A Fusion as operator arguments. A delayed cast's amax is not declared as mutated: the compiler
# would then see state that the backward pass changes, and that a recomputation changes twice.
_FUSION_SCHEMA = (
    "Tensor? mean=None, Tensor? rstd=None, Tensor? gamma=None, Tensor? beta=None, "
    "bool zero_centered=False, str? function=None, bool gated=False, float alpha=1., "
    "float limit=0., float offset=0., Tensor? gradient=None, ScalarType? sums=None, "
    "Tensor? scales=None, Tensor? amaxes=None, int index=0, str? source=None, Tensor? started=None"
)
_NO_NORM, _NOT_DELAYED = (None, None, None, None, False), (None, None, 0, None, None)
_NO_ACTIVATION = (None, False, 1, 0, 0)  # the compiler would make symbols of floats
_NOTHING_FUSED = (*_NO_NORM, *_NO_ACTIVATION, None, None, *_NOT_DELAYED)


def _flatten_delayed(delayed: Delayed) -> tuple[Any, ...]:
    return delayed.scales, delayed.amaxes, delayed.index, delayed.source, delayed.has_started()


def _flatten(fusion: Fusion) -> list[Any]:
    norm, activation, gradient, sums, delayed, _ = fusion
    flat = [
        *(_NO_NORM if norm is None else norm),
        *(_NO_ACTIVATION if activation is None else activation),
        gradient,
        None if sums is None else sums.dtype,
        *(_NOT_DELAYED if delayed is None else _flatten_delayed(delayed)),
    ]
    return [value.detach() if isinstance(value, Tensor) else value for value in flat]


def _unflatten(x: Tensor, given: tuple[Any, ...]) -> Fusion:
    """Rebuilds a Fusion and allocates its sums. The dispatcher omits trailing defaults."""
    flat = given + _NOTHING_FUSED[len(given) :]
    norm, activation = Norm(*flat[:5]), Activation(*flat[5:10])
    gradient, sums, scales, amaxes, index, source, started = flat[10:]
    delayed = Delayed(scales, amaxes, index, source, lambda _: started)
    fusion = Fusion(
        None if norm.rstd is None else norm,
        None if activation.function is None else activation,
        gradient,
        delayed=None if delayed.scales is None else delayed,
    )
    if sums is None:
        return fusion
    return fusion._replace(sums=x.new_empty(fusion.output_width(x.shape[1]), dtype=sums))


def _flat(copies: Quantized, fusion: Fusion) -> list[Tensor]:
    return copies.tensors() + ([] if fusion.sums is None else [fusion.sums])


def _copies_from(
    tensors: list[Tensor], spec: CastSpec, row: bool, col: bool, rows: int, cols: int
) -> Quantized:
    count = len(tensors) // 2 if row and col else len(tensors)
    return Quantized(
        operators.operand_from(tensors[:count], spec, False, rows, cols) if row else None,
        operators.operand_from(tensors[-count:], spec, True, rows, cols) if col else None,
    )


def _quantize_flat(
    x: Tensor, spec: str, row: bool, col: bool, seed: Tensor | None, *flat: Any
) -> list[Tensor]:
    check_extents(*x.shape)
    cast, fusion = operators.spec_from_text(spec), _unflatten(x, flat)
    if fusion.delayed is not None and fusion.delayed.source is not None:
        fusion = fusion._replace(delayed=resolve_scale_handle(fusion.delayed, cast, x.device))
    return _flat(backend_for(x.device).quantize(x, cast, row, col, seed, fusion), fusion)


def _quantize_fake(
    x: Tensor, spec: str, row: bool, col: bool, seed: Tensor | None, *flat: Any
) -> list[Tensor]:
    fusion = _unflatten(x, flat)
    shape = x.shape[0], fusion.output_width(x.shape[1])
    return _flat(empty_copies(operators.spec_from_text(spec), *shape, row, col, x.device), fusion)


_SCHEMA = f"(Tensor x, str spec, bool row, bool col, Tensor? seed, {_FUSION_SCHEMA}) -> Tensor[]"
_QUANTIZE = define(f"quantize{_SCHEMA}", _quantize_flat, _quantize_fake)
# Resolving a handle is Python, which a CUDA graph made by the compiler would skip.
_QUANTIZE_DELAYED = define(
    f"quantize_delayed{_SCHEMA}", _quantize_flat, _quantize_fake, torch.Tag.cudagraph_unsafe
)


def quantize(
    x: Tensor,
    spec: CastSpec,
    row: bool = True,
    col: bool = True,
    fusion: Fusion = NO_FUSION,
    seed: Tensor | None = None,
) -> Quantized:
    """Casts a high-precision matrix to a rowwise copy, a columnwise copy or both, in one read.

    A stochastic cast draws a seed unless it is given one.
    """
    if not (row or col):
        return Quantized(None, None)
    if spec.stochastic and seed is None:
        seed = draw_seed(x.device)
    if not is_traced(x):
        check_extents(*x.shape)
        return backend_for(x.device).quantize(x, spec, row, col, seed, fusion)

    operator = _QUANTIZE if fusion.delayed is None else _QUANTIZE_DELAYED
    tensors = operator(x.detach(), operators.spec_to_text(spec), row, col, seed, *_flatten(fusion))
    if fusion.sums is not None:
        fusion.sums.copy_(tensors[-1])
        tensors = tensors[:-1]
    return _copies_from(tensors, spec, row, col, x.shape[0], fusion.output_width(x.shape[1]))


def quantize_into(x: Tensor, copies: Quantized, fusion: Fusion = NO_FUSION) -> None:
    """Casts x, which has their shape and device, into existing copies.

    Unless the cast may be skipped, autograd learns that they changed.
    """
    spec, targets = copies.spec, copies.tensors()
    if is_traced(x) or is_traced(targets[0]):
        made = quantize(x, spec, copies.row is not None, copies.col is not None, fusion)
        for target, source in zip(targets, made.tensors(), strict=True):
            target.copy_(source)
        return
    seed = draw_seed(x.device) if spec.stochastic else None
    backend_for(x.device).quantize_into(x, copies, seed, fusion)
    if fusion.skip is None:
        torch.autograd.graph.increment_version(targets)


def quantize_part(
    x: Tensor, spec: CastSpec, row: bool, col: bool, fusion: Fusion, share: Share
) -> Quantized:
    """Casts a shard with the amaxes of the whole matrix. It cannot be traced."""
    if not (row or col):
        return Quantized(None, None)
    check_extents(*x.shape)
    seed = draw_seed(x.device) if spec.stochastic else None
    return backend_for(x.device).quantize_part(x, spec, row, col, seed, fusion, share)


def raise_to(maxima: list[Tensor], amax: Tensor) -> None:
    for own in maxima:
        torch.maximum(own, amax, out=own)


def _run_with_amax(x: Tensor, spec: CastSpec, col: bool, amax: Tensor) -> Quantized:
    least = stored_amax(amax, spec, x.dtype)
    return quantize_part(x, spec, True, col, NO_FUSION, lambda maxima: raise_to(maxima, least))


_QUANTIZE_WITH_AMAX = define(
    "quantize_with_amax(Tensor x, str spec, bool col, Tensor amax) -> Tensor[]",
    lambda x, spec, *rest: _run_with_amax(x, operators.spec_from_text(spec), *rest).tensors(),
    lambda x, spec, col, amax: _quantize_fake(x, spec, True, col, None),
)


def quantize_with_amax(x: Tensor, spec: CastSpec, col: bool, amax: Tensor) -> Quantized:
    """Casts to NVFP4, rowwise and optionally columnwise, with an amax of at least `amax`."""
    x = x.detach()
    if not is_traced(x):
        return _run_with_amax(x, spec, col, amax)
    tensors = _QUANTIZE_WITH_AMAX(x, operators.spec_to_text(spec), col, amax)
    return _copies_from(tensors, spec, True, col, x.shape[0], x.shape[1])


def _run_dequantize(operand: Operand, dtype: torch.dtype) -> Tensor:
    return backend_for(operand.data.device).dequantize(operand, dtype)


def _dequantize_flat(dtype: torch.dtype, *operand: Any) -> Tensor:
    return _run_dequantize(operators.unflatten(*operand), dtype)


def _dequantize_fake(
    dtype: torch.dtype, tensors: list[Tensor], spec: str, columnwise: bool, shape: list[int]
) -> Tensor:
    return tensors[0].new_empty(shape, dtype=dtype)


_DEQUANTIZE = define(
    f"dequantize(ScalarType dtype, {operators.operand_schema('x')}) -> Tensor",
    _dequantize_flat,
    _dequantize_fake,
)


def dequantize(operand: Operand, dtype: torch.dtype) -> Tensor:
    """Returns a copy's values as a [rows, cols] matrix."""
    if not is_traced(operand.data):
        return _run_dequantize(operand, dtype)
    matrix: Tensor = _DEQUANTIZE(dtype, *operators.flatten(operand))
    return matrix
