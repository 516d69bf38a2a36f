"""What the modules share: parameters, dropout, and a product under the current autocast."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from transformer_engine.common.arguments import check_count, check_number
from transformer_engine.jax.array_arguments import as_tuple
from transformer_engine.jax.dense import dense
from transformer_engine.jax.quantize import QuantizerFactory
from transformer_engine.jax.quantize.helper import current_plan
from transformer_engine.jax.sharding import LogicalAxes

Initializer = Callable[..., Array]  # (key, shape, dtype)
ROUNDING_RNG = "sr_rng"
DEFAULT_KERNEL_INIT: Initializer = nn.initializers.lecun_normal()


def parameter(
    module: nn.Module, name: str, init: Initializer, shape: tuple[int, ...], axes: LogicalAxes
) -> Array:
    """A parameter of the module's dtype, boxed with its logical axes if there are any."""
    if axes:
        init = nn.with_logical_partitioning(init, tuple(axes))
    value: Array = module.param(name, init, shape, module.dtype)
    return value


def side_by_side(inits: Sequence[Initializer]) -> Initializer:
    """Gives each initializer an equal share of a matrix's columns."""

    def init(key: Array, shape: tuple[int, int], dtype: Any) -> Array:
        part, keys = (shape[0], shape[1] // len(inits)), jax.random.split(key, len(inits))
        return jnp.hstack([one(keys[i], part, dtype) for i, one in enumerate(inits)])

    return init


def project(
    module: Any,
    x: Array,
    axes: Sequence[int],
    features: int | Iterable[int],
    kernel_axes: LogicalAxes,
    bias_axes: LogicalAxes,
    prefix: str = "",
    parts: int = 1,
) -> Array:
    """x times a kernel of the module's, summed over `axes`, plus a bias if the module uses one.

    The kernel is drawn as `parts` matrices, so that an initializer sees the true fan-in and out.
    """
    summed = tuple(x.shape[axis] for axis in axes)
    features = tuple(check_count("features", size, 1) for size in as_tuple(features))
    draw = module.kernel_init or DEFAULT_KERNEL_INIT
    draw = draw if parts == 1 else side_by_side([draw] * parts)

    def init(key: Array, shape: tuple[int, ...], dtype: Any) -> Array:
        return draw(key, (math.prod(summed), math.prod(features)), dtype).reshape(shape)

    kernel = parameter(module, f"{prefix}kernel", init, summed + features, kernel_axes)
    bias = None
    if module.use_bias:
        bias = parameter(module, f"{prefix}bias", module.bias_init, features, bias_axes)
    plan, key = current_plan(), None
    if plan is not None and plan.dy.stochastic and module.has_rng(ROUNDING_RNG):
        key = module.make_rng(ROUNDING_RNG)
    name = module.quantization_checkpoint_name
    quantizers = QuantizerFactory.create_set(key=key, checkpoint_name=name)
    return dense(x, kernel, bias, (axes, range(len(axes))), quantizer_set=quantizers)


def drop(
    module: nn.Module, name: str, x: Array, rng_name: str, shared_axes: Sequence[int] = ()
) -> Array:
    """Dropout at the rate in the module's field `name`, with one draw along the shared axes."""
    rate = check_number(name, getattr(module, name), 0, 1)
    if rate == 0:
        return x
    shared = {axis % x.ndim for axis in shared_axes}
    shape = [1 if axis in shared else size for axis, size in enumerate(x.shape)]
    kept = jax.random.bernoulli(module.make_rng(rng_name), 1 - rate, shape)
    return jnp.where(kept, x / ((1 - rate) or 1), 0)
