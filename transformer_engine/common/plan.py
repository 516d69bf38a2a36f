"""Turns a recipe into the casts of a linear layer. Nothing below a module sees a recipe."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

from transformer_engine.common.recipe import (
    CustomRecipe,
    DelayedScaling,
    Float8BlockScaling,
    Float8CurrentScaling,
    Format,
    MXFP8BlockScaling,
    NVFP4BlockScaling,
    Recipe,
)
from transformer_engine.common.spec import (
    FP8,
    FP8_BLOCK,
    MXFP8_E4M3,
    MXFP8_E5M2,
    NVFP4,
    NVFP4_ROTATED,
    CastSpec,
)

PRECISIONS = ("default", "exact", "fast")  # in the order of NVTEMatmulPrecision
ATTENTION_QUANTIZATIONS = ("fp8", "nvfp4_qk", "nvfp4_qk_pv")  # and of NVTEAttnQuantization


class LinearPlan(NamedTuple):
    """The casts of y = x w^T and of its gradient dy, and how their GEMMs run."""

    x: CastSpec
    w: CastSpec
    dy: CastSpec
    precision: str = "default"
    # Set if the three GEMMs do not share these casts. x and w are then those of the forward GEMM,
    # unless that has high precision.
    mixed: Mixed | None = None

    def gemms(self) -> tuple[LinearPlan | None, LinearPlan | None, LinearPlan | None]:
        """The plans of the GEMMs for y, dx and dw. None is high precision."""
        mixed = self.mixed
        return (self, self, self) if mixed is None else (mixed.fprop, mixed.dgrad, mixed.wgrad)

    def saved_copies(self) -> tuple[str | None, str | None]:
        """Which copy of x and of w the forward casts save: "col", "row", or None for the tensor."""
        if self.mixed is None:
            return "col", "col"
        fprop, dgrad, wgrad, dequantizes_x, dequantizes_w = self.mixed
        if fprop is None:
            return None, None
        of_x = "col" if wgrad is not None and wgrad.x == fprop.x else None
        of_w = "col" if dgrad is not None and dgrad.w == fprop.w else None
        return "row" if dequantizes_x else of_x, "row" if dequantizes_w else of_w

    def has_options(self) -> bool:
        """Whether one of its own three casts has one of NVFP4's options."""
        return self.x.has_options or self.w.has_options or self.dy.has_options

    def is_stochastic(self) -> bool:
        """Whether backward needs a seed."""
        _, dgrad, wgrad = self.gemms()
        return any(plan is not None and plan.dy.stochastic for plan in (dgrad, wgrad))

    def with_precision(self, precision: str) -> LinearPlan:
        mixed = self.mixed
        if mixed is not None:
            mixed = mixed.map(lambda plan: plan.with_precision(precision))
        return LinearPlan(self.x, self.w, self.dy, precision, mixed)

    def with_weight(self, w: CastSpec) -> LinearPlan:
        """Returns the plan in which `w` replaces each cast that equals `self.w`."""
        mixed = self.mixed
        if mixed is not None:
            mixed = mixed.map(lambda plan: plan.with_weight(w) if plan.w == self.w else plan)
        return LinearPlan(self.x, w, self.dy, self.precision, mixed)

    def with_layout(self, layout: str) -> LinearPlan:
        x, w, dy = (
            self.x.with_layout(layout),
            self.w.with_layout(layout),
            self.dy.with_layout(layout),
        )
        return LinearPlan(x, w, dy, self.precision, self.mixed)


class Mixed(NamedTuple):
    """A plan for each GEMM, of which it reads its two operands' casts. None is high precision."""

    fprop: LinearPlan | None
    dgrad: LinearPlan | None
    wgrad: LinearPlan | None
    # Backward starts from the values that the forward GEMM multiplied, not from the tensor.
    dequantizes_x: bool = False
    dequantizes_w: bool = False

    def map(self, change: Callable[[LinearPlan], LinearPlan]) -> Mixed:
        fprop, dgrad, wgrad = [
            None if plan is None else change(plan) for plan in (self.fprop, self.dgrad, self.wgrad)
        ]
        return Mixed(fprop, dgrad, wgrad, self.dequantizes_x, self.dequantizes_w)


class ScaleUpdate(NamedTuple):
    """How delayed scaling turns amaxes into scales: the fields of its recipe, frozen."""

    margin: int
    hybrid: bool
    history_length: int
    amax_algorithm: str | Callable[..., Any]
    scale_algorithm: Callable[..., Any] | None
    reduce: bool

    def recipe(self) -> DelayedScaling:
        return DelayedScaling(
            self.margin,
            Format.HYBRID if self.hybrid else Format.E4M3,
            self.history_length,
            self.amax_algorithm,
            self.scale_algorithm,
            self.reduce,
            backward_override=None,
        )


def _fp8_plan(hybrid: bool, power_of_two: bool) -> LinearPlan:
    x = FP8._replace(power_of_two=power_of_two)
    return LinearPlan(x, x, x._replace(element="e5m2") if hybrid else x)


def _fp8_block_plan(hybrid: bool, f32_scales: bool, *tiled: bool) -> LinearPlan:
    x, w, dy = (FP8_BLOCK._replace(power_of_two=not f32_scales, square=each) for each in tiled)
    return LinearPlan(x, w, dy._replace(element="e5m2") if hybrid else dy)


def _mxfp8_plan(hybrid: bool, square: bool) -> LinearPlan:
    dy = MXFP8_E5M2 if hybrid else MXFP8_E4M3
    return LinearPlan(MXFP8_E4M3, MXFP8_E4M3._replace(square=square), dy)


def _nvfp4_plan(no_hadamard: bool, no_stochastic: bool, no_square: bool) -> LinearPlan:
    x = NVFP4._replace(hadamard=not no_hadamard)
    return LinearPlan(
        x, NVFP4._replace(square=not no_square), x._replace(stochastic=not no_stochastic)
    )


def _tabulate(make: Callable[..., LinearPlan], switches: int) -> dict[tuple[bool, ...], LinearPlan]:
    """Precomputes a recipe's plans. Making a plan takes longer than a small layer's kernels."""
    # Loss scalers and loss checks must see a NaN or an infinity, which a cast would hide.
    return {
        setting: LinearPlan(*(spec._replace(keep_nonfinite=True) for spec in make(*setting)[:3]))  # type: ignore[arg-type]
        for setting in itertools.product((False, True), repeat=switches)
    }


_MXFP8_PLANS = _tabulate(_mxfp8_plan, 2)
_NVFP4_PLANS = _tabulate(_nvfp4_plan, 3)
_ROTATED = NVFP4_ROTATED._replace(keep_nonfinite=True)
_ROTATED_BACKWARD = LinearPlan(_ROTATED, _ROTATED, _ROTATED)
_FP8_PLANS = _tabulate(_fp8_plan, 2)
_FP8_BLOCK_PLANS = _tabulate(_fp8_block_plan, 5)


def _with_options(plan: LinearPlan, recipe: NVFP4BlockScaling) -> LinearPlan:
    def of(spec: CastSpec, operand: str, row_scaled: bool) -> CastSpec:
        if recipe.nvfp4_4over6 not in (operand, "all"):
            searched = recipe.nvfp4_scale_search in (operand, "all")
            # With headroom a weight keeps its values when it is cast again. x keeps its range.
            headroom = searched and operand == "weights"
            return spec.with_options("", headroom, row_scaled, searched)
        headroom = recipe.nvfp4_4over6_e4m3_use_256 in (operand, "all")
        return spec.with_options(recipe.nvfp4_4over6_err_mode, headroom, row_scaled)

    x = of(plan.x, "activations", recipe.row_scaled_activation)
    return LinearPlan(x, of(plan.w, "weights", False), plan.dy)


def _nvfp4_casts(recipe: NVFP4BlockScaling) -> LinearPlan:
    searched, is_rotated = recipe.nvfp4_scale_search, recipe.nvfp4_rotated_backward
    plan = _NVFP4_PLANS[
        recipe.disable_rht or is_rotated,
        recipe.disable_stochastic_rounding,
        recipe.disable_2d_quantization or searched in ("weights", "all"),
    ]
    if searched != "none" or recipe.row_scaled_activation or recipe.nvfp4_4over6 != "none":
        recipe.check_combination()
        plan = _with_options(plan, recipe)
    if not is_rotated:
        return plan
    mixed = Mixed(plan, _ROTATED_BACKWARD, _ROTATED_BACKWARD, True, True)
    return LinearPlan(plan.x, plan.w, plan.dy, plan.precision, mixed)


def _casts_of(recipe: Recipe) -> LinearPlan:
    if isinstance(recipe, DelayedScaling):
        return _FP8_PLANS[recipe.fp8_format is Format.HYBRID, False]
    if isinstance(recipe, Float8CurrentScaling):
        return _FP8_PLANS[recipe.fp8_format is Format.HYBRID, recipe.use_power_2_scales]
    if isinstance(recipe, Float8BlockScaling):
        hybrid = recipe.fp8_format is Format.HYBRID
        return _FP8_BLOCK_PLANS[(hybrid, recipe.use_f32_scales, *recipe.tiled_operands())]
    if isinstance(recipe, MXFP8BlockScaling):
        return _MXFP8_PLANS[recipe.fp8_format is Format.HYBRID, recipe.enable_2d_quantization]
    if isinstance(recipe, NVFP4BlockScaling):
        return _nvfp4_casts(recipe)
    if isinstance(recipe, CustomRecipe):
        raise NotImplementedError(
            "recipe is a CustomRecipe, which only the layers of a PyTorch autocast take; give this "
            "function a recipe with one format, such as MXFP8BlockScaling()"
        )
    raise TypeError(
        "recipe must be an instance such as MXFP8BlockScaling() or NVFP4BlockScaling(), "
        f"not {recipe!r}"
    )


def with_overrides(plan: LinearPlan, recipe: Recipe) -> LinearPlan:
    """Takes out the casts of the GEMMs that the recipe's options run in high precision."""
    override, (no_fprop, no_dgrad, no_wgrad) = (
        recipe.backward_override,
        recipe.override_linear_precision,
    )
    if not (override or no_fprop or no_dgrad or no_wgrad):
        return plan
    fprop, dgrad, wgrad, of_x, of_w = plan.mixed or Mixed(plan, plan, plan)
    if override is not None:
        dgrad = wgrad = None
        of_x = of_w = override == "dequantized"
    fprop, dgrad = None if no_fprop else fprop, None if no_dgrad else dgrad
    mixed = Mixed(fprop, dgrad, None if no_wgrad else wgrad, of_x, of_w)
    return LinearPlan(plan.x, plan.w, plan.dy, plan.precision, mixed)


def plan_for(recipe: Recipe) -> LinearPlan:
    return with_overrides(_casts_of(recipe), recipe)


def attention_quantization_for(recipe: Recipe) -> str:
    """One of ATTENTION_QUANTIZATIONS, or "none"."""
    if not (recipe.fp8_dpa or recipe.fp8_mha):
        return "none"
    return f"nvfp4_{recipe.nvfp4_attention}" if isinstance(recipe, NVFP4BlockScaling) else "fp8"


def scale_update_for(recipe: Recipe) -> ScaleUpdate | None:
    """Returns the recipe's rule for updating scales; None unless it is DelayedScaling."""
    if not isinstance(recipe, DelayedScaling):
        return None
    return ScaleUpdate(
        recipe.margin,
        recipe.fp8_format is Format.HYBRID,
        recipe.amax_history_len,
        recipe.amax_compute_algo,
        recipe.scaling_factor_compute_algo,
        recipe.reduce_amax,
    )
