"""Chooses the back end for a platform, and the layout that a layer's casts write for it."""

from __future__ import annotations

import warnings

import jax

from transformer_engine.common.arguments import env_choice
from transformer_engine.common.library import (
    HOST,
    NotSupportedError,
    choose_path,
    facts_of,
    layout_for,
    log,
    why_no_gpu,
    why_not_arch,
)
from transformer_engine.common.plan import LinearPlan
from transformer_engine.jax.backends.interface import Backend
from transformer_engine.jax.backends.native import backend_on
from transformer_engine.jax.backends.reference import REFERENCE

# `with use_backend(name)` overrides NVTE_BACKEND.
use_backend = jax.make_user_context(None)


def wanted_backend() -> str:
    return use_backend.value or env_choice("NVTE_BACKEND", ("auto", "native", "reference"), "auto")


def default_device() -> jax.Device:
    """Where arrays go unless they are placed."""
    device = jax.default_device.value
    return device if isinstance(device, jax.Device) else jax.local_devices(backend=device)[0]


def platform_of(device: jax.Device) -> str:
    """JAX calls both NVIDIA's and AMD's platform "gpu"."""
    is_cuda = device.platform == "gpu" and "cuda" in device.client.platform_version.lower()
    return "cuda" if is_cuda else str(device.platform)


def core_index(platform: str, wanted: str) -> int | None:
    """The core's number for the platform's first device, or None if the reference serves it."""
    if wanted == "reference":
        return None
    if platform == "cpu":
        return HOST
    reason: str | None = "the core runs on CPUs and NVIDIA GPUs only"
    if platform == "cuda":
        index: int = jax.local_devices(backend="cuda")[0].local_hardware_id
        reason = why_no_gpu() or why_not_arch(facts_of(index))
        if reason is None:
            return index
    if wanted == "native":
        raise NotSupportedError(f"NVTE_BACKEND=native cannot serve this device: {reason}")
    warnings.warn(f"using the slow reference back end: {reason}", RuntimeWarning, stacklevel=1)
    return None


def backend_for(platform: str, wanted: str) -> Backend:
    index = core_index(platform, wanted)
    return REFERENCE if index is None else backend_on(index)


def path_for(device: jax.Device, format: str, precision: str) -> str:
    """Returns the GEMM path on `device`. Raises NotSupportedError, with the fix, if it has none."""
    index = core_index(platform_of(device), wanted_backend())
    if index is None:
        return "decoded"
    path, reason = choose_path(facts_of(index), format, precision)
    log(f"{device}: {format} at {precision} precision runs {path}: {reason}")
    return path


def with_device_layout(plan: LinearPlan) -> LinearPlan:
    """Returns the plan with the layout that the default device's GEMMs read.

    Shapes are fixed before the platform is known. Every platform takes both layouts.
    """
    return plan.with_layout(layout_for(path_for(default_device(), plan.x.format, plan.precision)))
