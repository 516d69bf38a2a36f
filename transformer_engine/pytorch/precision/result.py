"""What is measured of one layer under one recipe, and how it is printed."""

from __future__ import annotations

from typing import NamedTuple


class LayerPrecision(NamedTuple):
    """Each figure is a fraction, or None if the batch gave nothing to measure.

    An error is the Frobenius norm of the difference from the FP32 product, over that product's.
    A value is flushed if the cast made it zero, and clipped if it lay beyond its block's range.
    """

    output_error: float | None
    input_grad_error: float | None
    weight_grad_error: float | None
    input_flushed: float | None
    weight_flushed: float | None
    grad_flushed: float | None
    input_clipped: float | None
    weight_clipped: float | None
    grad_clipped: float | None


# For the figures above, three at a time.
HEADINGS = {"error": ("y", "dx", "dw"), "flushed": ("x", "w", "dy"), "clipped": ("x", "w", "dy")}

Results = dict[str, dict[str, LayerPrecision]]  # by layer, then by recipe


def percent(figure: float | None) -> str:
    return "-" if figure is None else f"{100 * figure:.1f}"


def label(name: str) -> str:
    return name or "(the model)"
