"""LayerNorm and RMSNorm, which XLA fuses with their neighbours."""

from __future__ import annotations

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from transformer_engine.common.arguments import check_choice, check_number
from transformer_engine.jax.array_arguments import check_floats
from transformer_engine.jax.flax.fields import CheckedModule, Initializer
from transformer_engine.jax.flax.parameters import parameter
from transformer_engine.jax.sharding import LogicalAxes


def normalize(module: Any, x: Array, bias_init: Initializer, bias_axes: LogicalAxes) -> Array:
    """The norm of x's last axis that the module's fields describe, in FP32 and rounded once."""
    if x.ndim == 0:
        raise ValueError("the input of a norm must have an axis to normalize")
    kind = module.layernorm_type.lower().replace("_", "").replace("-", "")
    check_choice("layernorm_type", kind, ("layernorm", "rmsnorm"))
    epsilon = check_number("epsilon", module.epsilon, 0)
    neutral = nn.initializers.zeros if module.zero_centered_gamma else nn.initializers.ones
    compute_dtype, features = jnp.promote_types(x.dtype, jnp.float32), x.shape[-1:]

    def vector(name: str, init: Initializer, axes: LogicalAxes) -> Array:
        values = parameter(module, name, init, features, axes).astype(compute_dtype)
        return jax.lax.broadcast_to_rank(values, x.ndim)

    scale = vector("scale", module.scale_init or neutral, module.scale_axes)
    y = x.astype(compute_dtype)
    if kind == "layernorm":
        y -= y.mean(-1, keepdims=True)
    y *= jax.lax.rsqrt(jnp.square(y).mean(-1, keepdims=True) + epsilon)
    y *= scale + 1 if module.zero_centered_gamma else scale
    if kind == "layernorm":
        y += vector("ln_bias", bias_init, bias_axes)
    return y.astype(x.dtype)


class LayerNorm(CheckedModule):
    """Normalizes the last axis. Its parameters are `scale` and, unless for "rmsnorm", `ln_bias`.

    Attributes:
        zero_centered_gamma: multiplies by 1 + scale.
        dtype: of the parameters, in every module here. Results have the input's.
    """

    epsilon: float = 1e-6
    layernorm_type: str = "layernorm"
    zero_centered_gamma: bool = False
    scale_init: Initializer | None = None
    scale_axes: LogicalAxes = ("embed",)
    bias_init: Initializer = nn.initializers.zeros
    bias_axes: LogicalAxes = ("embed",)
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, x: Array) -> Array:
        return normalize(self, check_floats("x", x), self.bias_init, self.bias_axes)
