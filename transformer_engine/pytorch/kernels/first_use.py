"""Checks a path that this project has never run on real hardware before a user relies on it."""

from __future__ import annotations

import functools

import torch

from transformer_engine.common.library import facts_of
from transformer_engine.common.plan import plan_for
from transformer_engine.common.recipe import MXFP8BlockScaling, NVFP4BlockScaling, Recipe
from transformer_engine.common.spec import CastSpec
from transformer_engine.pytorch.backends import native
from transformer_engine.pytorch.backends.interface import Backend
from transformer_engine.pytorch.backends.native.fields import index_of
from transformer_engine.pytorch.kernels.comparison import compare_layer
from transformer_engine.pytorch.kernels.routes import Route, route_for

_RUN_BY_US = (0, 90)  # the host and Hopper
_RECIPES: dict[str, Recipe] = {
    "mxfp8": MXFP8BlockScaling(),
    "nvfp4": NVFP4BlockScaling(False, False, False),
}
_SHAPE = (200, 160, 288)  # more than one scale tile each way, and ragged


@functools.cache
def _check(device: torch.device, format: str, precision: str) -> Route:
    route = route_for(device, format, precision)
    if route.backend.NAME != native.NAME:
        return route
    capability = facts_of(index_of(device)).compute_capability
    if capability in _RUN_BY_US:
        return route
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            f"the first {format} product on SM{capability} checks itself against the reference, "
            "which cannot be captured; run one step before capturing a CUDA graph"
        )

    plan = plan_for(_RECIPES[format])._replace(precision=precision)
    with torch.device("cpu"):
        failed = [f for f in compare_layer(plan, device, _SHAPE, torch.bfloat16) if not f.passed]
    if not failed:
        return route
    only_products = not failed[0].what.startswith("cast")
    way_out = (
        "NVTE_DISABLE_NATIVE_BLOCK_SCALING=1 for the decoded product"
        if only_products and route.path == "native"
        else "NVTE_BACKEND=reference for plain PyTorch"
    )
    raise RuntimeError(
        f"the {route.path} {format} path on SM{capability} disagrees with the reference in: "
        f"{', '.join(finding.what for finding in failed)}. Set {way_out}, which has the same "
        "numerics, and please report the output of `python -m transformer_engine info --json`."
    )


@functools.cache
def checked_backend(device: torch.device, spec: CastSpec, precision: str) -> Backend:
    """The back end for products with this cast. Raises for as long as its check fails."""
    return _check(device, spec.format, precision).backend


def forget_checks() -> None:
    """Makes the next product check again."""
    _check.cache_clear()
    checked_backend.cache_clear()
