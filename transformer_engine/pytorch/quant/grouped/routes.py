"""Chooses the back ends of grouped casts and of grouped GEMMs for a device."""

from __future__ import annotations

import functools
import warnings
from typing import Any

import torch

from transformer_engine.common.arguments import env_choice
from transformer_engine.common.library import NotSupportedError, log
from transformer_engine.common.plan import LinearPlan
from transformer_engine.common.spec import CastSpec
from transformer_engine.pytorch.quant.grouped import native, reference, sm90
from transformer_engine.pytorch.quant.grouped.interface import Backend, GemmBackend
from transformer_engine.pytorch.quant.grouped.triton import gemms as triton
from transformer_engine.pytorch.quant.native.gemms import uses_cublaslt
from transformer_engine.pytorch.quant.operators import plan_from_text, plan_to_text

# The kernels, in order of preference. Each module has a NAME and a `why_not`, which for casts takes
# the device alone.
_CAST_KERNELS: tuple[Backend, ...] = (native,)
_GEMM_KERNELS: tuple[GemmBackend, ...] = (sm90, triton)


def _wanted() -> str:
    return env_choice("NVTE_BACKEND", ("auto", "native", "reference"), "auto")


def _choose(kernels: tuple[Any, ...], what: str, device: torch.device, *problem: object) -> Any:
    """The first kernels that do not refuse, or else the reference, as NVTE_BACKEND allows."""
    if _wanted() == "reference":
        return reference
    refusals = []
    for backend in kernels:
        reason = backend.why_not(device, *problem)
        if reason is None:
            log(f"{device}: {what} run on the {backend.NAME} back end")
            return backend
        log(f"{device}: the {backend.NAME} back end refuses {what}: {reason}")
        refusals.append(reason)
    if device.type == "cpu":
        return reference
    reasons = "; ".join(refusals)
    if _wanted() == "native":
        raise NotSupportedError(f"NVTE_BACKEND=native has no {what} for {device}: {reasons}")
    message = f"{what} on {device} take the slow reference, which waits for the device: {reasons}"
    warnings.warn(message, RuntimeWarning, stacklevel=3)
    return reference


@functools.cache
def casts_for(device: torch.device) -> Backend:
    backend: Backend = _choose(_CAST_KERNELS, "grouped casts", device)
    return backend


@functools.cache
def gemms_for(
    device: torch.device, operands: CastSpec | torch.dtype, precision: str
) -> GemmBackend:
    """`operands` is the spec of a quantized operand, or the dtype of high-precision operands."""
    what = f"grouped {operands.format if isinstance(operands, CastSpec) else operands} GEMMs"
    backend: GemmBackend = _choose(_GEMM_KERNELS, what, device, operands, precision)
    return backend


def _has_kernels(device: torch.device, operands: CastSpec | torch.dtype, precision: str) -> bool:
    casts: tuple[Any, ...] = _CAST_KERNELS
    return any(kernels.why_not(device) is None for kernels in casts) and any(
        kernels.why_not(device, operands, precision) is None for kernels in _GEMM_KERNELS
    )


@functools.cache
def _should_group(device: torch.device, plan: LinearPlan | None, dtype: torch.dtype) -> bool:
    if device.type in ("cpu", "meta"):
        return not uses_cublaslt(device)
    if _wanted() == "reference":
        return False
    return all(
        _has_kernels(device, dtype, "default")
        if gemm is None
        else _has_kernels(device, gemm.x, gemm.precision)
        for gemm in ([None] if plan is None else plan.gemms())
    )


@torch.compiler.assume_constant_result
def _should_group_compiled(device: torch.device, plan: str, dtype: torch.dtype) -> bool:
    return _should_group(device, plan_from_text(plan), dtype)


def should_group(device: torch.device, plan: LinearPlan | None, dtype: torch.dtype) -> bool:
    """False on a GPU that would take the reference, which a dense layer for each group beats."""
    if torch.compiler.is_compiling():
        return bool(_should_group_compiled(device, plan_to_text(plan), dtype))
    return _should_group(device, plan, dtype)


def forget_grouped_routes() -> None:
    """Makes the next call choose afresh."""
    for cached in (casts_for, gemms_for, _should_group):
        cached.cache_clear()
