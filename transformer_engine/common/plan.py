"""Turns a recipe into the casts of a linear layer. Nothing below a module sees a recipe."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import NamedTuple

from transformer_engine.common.recipe import Format, MXFP8BlockScaling, NVFP4BlockScaling, Recipe
from transformer_engine.common.spec import MXFP8_E4M3, MXFP8_E5M2, NVFP4, CastSpec

PRECISIONS = ("default", "exact", "fast")  # in the order of NVTEMatmulPrecision


class LinearPlan(NamedTuple):
    """The casts of y = x w^T and of its gradient dy, and how their products run."""

    x: CastSpec
    w: CastSpec
    dy: CastSpec
    precision: str = "default"

    def with_layout(self, layout: str) -> LinearPlan:
        x, w, dy = (
            self.x.with_layout(layout),
            self.w.with_layout(layout),
            self.dy.with_layout(layout),
        )
        return LinearPlan(x, w, dy, self.precision)


def _mxfp8_plan(hybrid: bool, square: bool) -> LinearPlan:
    dy = MXFP8_E5M2 if hybrid else MXFP8_E4M3
    return LinearPlan(MXFP8_E4M3, MXFP8_E4M3._replace(square=square), dy)


def _nvfp4_plan(no_hadamard: bool, no_stochastic: bool, no_square: bool) -> LinearPlan:
    x = NVFP4._replace(hadamard=not no_hadamard)
    return LinearPlan(
        x, NVFP4._replace(square=not no_square), x._replace(stochastic=not no_stochastic)
    )


def _tabulate(make: Callable[..., LinearPlan], switches: int) -> dict[tuple[bool, ...], LinearPlan]:
    """Every plan of a recipe, since making one takes longer than a small layer's kernels."""
    # Loss scalers and loss checks must see a NaN or an infinity, which a cast would hide.
    return {
        setting: LinearPlan(*(spec._replace(keep_nonfinite=True) for spec in make(*setting)[:3]))  # type: ignore[arg-type]
        for setting in itertools.product((False, True), repeat=switches)
    }


_MXFP8_PLANS = _tabulate(_mxfp8_plan, 2)
_NVFP4_PLANS = _tabulate(_nvfp4_plan, 3)


def plan_for(recipe: Recipe) -> LinearPlan:
    if isinstance(recipe, MXFP8BlockScaling):
        return _MXFP8_PLANS[recipe.fp8_format is Format.HYBRID, recipe.enable_2d_quantization]
    if isinstance(recipe, NVFP4BlockScaling):
        return _NVFP4_PLANS[
            recipe.disable_rht, recipe.disable_stochastic_rounding, recipe.disable_2d_quantization
        ]
    raise TypeError(
        "recipe must be an instance such as MXFP8BlockScaling() or NVFP4BlockScaling(), "
        f"not {recipe!r}"
    )
