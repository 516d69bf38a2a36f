"""A linear layer y = x w + b, forward and backward: three casts and three GEMMs.

x is [M, K], w is [K, N], and y and dy are [M, N]. Each letter is a Side of one or more axes.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero, custom_vjp_primal_tree_values

from transformer_engine.common.plan import LinearPlan
from transformer_engine.jax.kernels import Copy, Side, gemm, quantize, side_of, tile_of

Seeds = tuple[Array | None, Array | None, Array | None]  # of the casts of x, w and dy


class LinearArgs(NamedTuple):
    """The static arguments of `linear`: its plan and the axes of M, K and N."""

    plan: LinearPlan
    m: Side
    k: Side
    n: Side
    checkpoint_name: str | None = None

    @staticmethod
    def of_shapes(
        plan: LinearPlan, m: Sequence[int], k: Sequence[int], n: Sequence[int]
    ) -> LinearArgs:
        tile = max(tile_of(spec) for spec in (plan.x, plan.w, plan.dy))
        return LinearArgs(plan, side_of("m", m, tile), side_of("k", k, tile), side_of("n", n, tile))


@jax.tree_util.register_static
class _Dtypes(tuple[Any, Any]):
    """The dtypes of dw and of the bias gradient; None for a gradient that is not needed."""


_Saved = tuple[Copy | None, Copy | None, Array | None, _Dtypes]


def _forward(
    args: LinearArgs,
    x: Array,
    w: Array,
    bias: Array | None,
    seeds: Seeds,
    keep_x: bool,
    keep_w: bool,
) -> tuple[Array, Copy | None, Copy | None]:
    plan, m, k, n, _ = args
    x_row, x_col, _ = quantize(x, (m, k), plan.x, True, keep_x, seeds[0])
    w_row, w_col, _ = quantize(w, (k, n), plan.w, keep_w, True, seeds[1])
    assert x_row is not None and w_col is not None
    y = gemm(x_row, w_col, x.dtype, plan.precision, None if bias is None else bias.astype(x.dtype))
    return y, x_col, w_row


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def linear(args: LinearArgs, x: Array, w: Array, bias: Array | None, seeds: Seeds) -> Array:
    """Returns y in x's dtype."""
    return _forward(args, x, w, bias, seeds, False, False)[0]


def _forward_and_save(
    args: LinearArgs,
    x: CustomVJPPrimal,
    w: CustomVJPPrimal,
    bias: CustomVJPPrimal | None,
    seeds: Any,
) -> tuple[Array, _Saved]:
    """Runs the forward pass, and saves only the quantized copies that a gradient needs."""
    bias_value, seeds = custom_vjp_primal_tree_values((bias, seeds))
    y, *copies = _forward(args, x.value, w.value, bias_value, seeds, w.perturbed, x.perturbed)
    if args.checkpoint_name is not None:
        copies = jax.tree.map(partial(checkpoint_name, name=args.checkpoint_name), copies)
    dtypes = _Dtypes(each.value.dtype if each and each.perturbed else None for each in (w, bias))
    return y, (copies[0], copies[1], seeds[2], dtypes)


def _backward(args: LinearArgs, saved: _Saved, dy: Array) -> tuple[Array | None, ...]:
    plan, m, _, n, _ = args
    x_col, w_row, seed, (w_dtype, bias_dtype) = saved
    dx = dw = None
    if isinstance(dy, SymbolicZero):
        return None, None, None, None
    by_row = w_row is not None or x_col is None  # a cast must run, since it sums the bias gradient
    dy_row, dy_col, sums = quantize(
        dy, (m, n), plan.dy, by_row, x_col is not None, seed, bias_dtype is not None
    )
    if dy_row is not None and w_row is not None:  # [M, N] [K, N]^T
        dx = gemm(dy_row, w_row, dy.dtype, plan.precision)
    if dy_col is not None and x_col is not None:  # [K, M] [N, M]^T
        dw = gemm(x_col, dy_col, w_dtype, plan.precision)
    return dx, dw, None if sums is None else sums.astype(bias_dtype), None


linear.defvjp(_forward_and_save, _backward, symbolic_zeros=True)
