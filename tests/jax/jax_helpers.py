import jax
import numpy as np

from transformer_engine.common.recipe import (
    Float8BlockScaling,
    Float8CurrentScaling,
    MXFP8BlockScaling,
    NVFP4BlockScaling,
)
from transformer_engine.jax import dense
from transformer_engine.jax.quantize import QuantizerFactory

ON_GPU = jax.default_backend() == "gpu"
RECIPES = {
    "mxfp8": MXFP8BlockScaling(),
    "nvfp4": NVFP4BlockScaling(disable_stochastic_rounding=True),
    "fp8": Float8CurrentScaling(),
    "fp8_block": Float8BlockScaling(),
}


def draw(*shapes, dtype=np.float32, seed=0):
    generator = np.random.default_rng(seed)
    return [generator.standard_normal(shape, np.float32).astype(dtype) for shape in shapes]


def layer_arrays(m, k, n, dtype=np.float32):
    """x, w, bias and dy."""
    return draw((m, k), (k, n), (n,), (m, n), dtype=dtype)


def error(got, expected):
    """Relative, in the Frobenius norm."""
    got, expected = np.asarray(got, np.float64), np.asarray(expected, np.float64)
    assert got.shape == expected.shape
    return np.linalg.norm(got - expected) / np.linalg.norm(expected)


def assert_close(got, expected, tolerance):
    errors = jax.tree.leaves(jax.tree.map(error, list(got), list(expected)))
    assert errors and all(each <= tolerance for each in errors), errors


def step_of(function):
    """(inputs..., the output's gradient) -> (output, the inputs' gradients...)."""

    def step(*arrays):
        out, pullback = jax.vjp(function, *arrays[:-1])
        return out, *pullback(arrays[-1])

    return step


def layer_of(recipe, key=None, precision=None, **options):
    """A dense layer of x, w and bias. Without a recipe it is not quantized."""
    quantizers = QuantizerFactory.create_set(recipe, key=key, precision=precision)

    def layer(x, w, bias=None):
        dims = options.get("contracting_dims", ((-1,), (0,)))
        return dense(x, w, bias, dims, quantizer_set=quantizers)

    return layer


def train_step(recipe, *arrays, **options):
    return jax.jit(step_of(layer_of(recipe, **options)))(*arrays)
