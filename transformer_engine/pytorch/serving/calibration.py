"""Finds the amax of each GEMM's input, for a server that quantizes activations to NVFP4."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from transformer_engine.common.arguments import first_of
from transformer_engine.common.recipe import Recipe
from transformer_engine.pytorch.models.weight_gemms import WeightGemm, call, observing
from transformer_engine.pytorch.module.shared_scales import amax_of
from transformer_engine.pytorch.quantization import autocast

Calibration = Iterable[Any] | Callable[[Module], object]


def _run(model: Module, calibration: Calibration) -> None:
    if isinstance(calibration, Tensor | Mapping):
        call(model, calibration)
    elif isinstance(calibration, Iterable):
        for batch in calibration:
            call(model, batch)
    else:
        calibration(model)


def check_calibration(calibration: object) -> None:
    is_usable = callable(calibration) or isinstance(calibration, Iterable | None)
    if isinstance(calibration, str | bytes) or not is_usable:
        raise TypeError(
            f"calibration must be batches or a function that runs the model, not {calibration!r}"
        )


def calibrate(
    model: Module, gemms: list[WeightGemm], recipe: Recipe, calibration: Calibration
) -> dict[str, float]:
    """Returns each GEMM's input amax. The model runs under the recipe, as it did in training."""
    seen: dict[str, Tensor] = {}

    def observe(gemm: WeightGemm, x: Tensor, y: Tensor) -> Tensor:
        if x.numel() > 0:
            seen[gemm.name] = amax_of([x, seen.get(gemm.name, x.new_zeros(1))])
        return y

    with torch.no_grad(), observing(model, gemms, observe), autocast(recipe=recipe):
        _run(model, calibration)
    amaxes = {name: float(amax) for name, amax in seen.items()}
    if not amaxes:
        raise ValueError("calibration ran none of the layers; it needs at least one batch")
    for name, amax in amaxes.items():
        if not math.isfinite(amax):
            raise ValueError(f"calibration gave {name} an input that holds {amax}")

    if idle := [gemm.name for gemm in gemms if gemm.name not in amaxes]:
        warnings.warn(
            f"calibration never reached {first_of(idle)}; such a layer gets the largest input "
            "amax of the others",
            stacklevel=4,
        )
        amaxes |= dict.fromkeys(idle, max(amaxes.values()))
    return amaxes
