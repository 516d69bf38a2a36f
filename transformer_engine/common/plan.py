"""Turns a recipe into the casts of a linear layer. Nothing below a module sees a recipe."""

from __future__ import annotations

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

    def with_casts(self, **changes: str | bool) -> LinearPlan:
        """The same plan with these fields changed in every cast."""
        x, w, dy = (spec._replace(**changes) for spec in (self.x, self.w, self.dy))  # type: ignore[arg-type]
        return self._replace(x=x, w=w, dy=dy)


def _mxfp8_plan(recipe: MXFP8BlockScaling) -> LinearPlan:
    return LinearPlan(
        x=MXFP8_E4M3,
        w=MXFP8_E4M3._replace(square=recipe.enable_2d_quantization),
        dy=MXFP8_E5M2 if recipe.fp8_format is Format.HYBRID else MXFP8_E4M3,
    )


def _nvfp4_plan(recipe: NVFP4BlockScaling) -> LinearPlan:
    transformed = NVFP4._replace(hadamard=not recipe.disable_rht)
    return LinearPlan(
        x=transformed,
        w=NVFP4._replace(square=not recipe.disable_2d_quantization),
        dy=transformed._replace(stochastic=not recipe.disable_stochastic_rounding),
    )


def plan_for(recipe: Recipe) -> LinearPlan:
    if not isinstance(recipe, MXFP8BlockScaling | NVFP4BlockScaling):
        raise TypeError(
            f"recipe must be an instance such as MXFP8BlockScaling() or NVFP4BlockScaling(), "
            f"not {recipe!r}"
        )
    recipe.validate()
    plan = _mxfp8_plan(recipe) if isinstance(recipe, MXFP8BlockScaling) else _nvfp4_plan(recipe)
    # Loss scalers and loss checks must see a NaN or an infinity, which a cast would hide.
    return plan.with_casts(keep_nonfinite=True)
