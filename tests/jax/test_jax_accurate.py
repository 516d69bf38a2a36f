"""NVFP4BlockScaling.accurate() in dense, grouped and Flax layers."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax_helpers import ON_GPU, draw, error, layer_of, step_of

import transformer_engine.jax as te
from transformer_engine.common.recipe import NVFP4BlockScaling
from transformer_engine.jax.dense import grouped_dense
from transformer_engine.jax.quantize import (
    QuantizerFactory,
    ScalingMode,
    get_device_compute_capability,
)

ACCURATE = NVFP4BlockScaling.accurate()
KEYS = jax.random.split(jax.random.key(0), 32)
if get_device_compute_capability() == 90:
    pytestmark = pytest.mark.filterwarnings("error:grouped GEMMs take the slow reference")


def rounded(x, e4m3_max=448):
    mode = ScalingMode.NVFP4_1D_SCALING
    quantizer = QuantizerFactory.create(
        scaling_mode=mode, nvfp4_scale_search=True, nvfp4_e4m3_max=e4m3_max
    )
    return np.asarray(quantizer.quantize(x).dequantize())


def assert_converges(steps, x, w, dy, rows=slice(None), group=...):
    """The gradients' means, over keys, are those of the values that forward multiplied."""
    x, w, dy = rounded(x[rows]), rounded(w[group].T, 256).T, dy[rows]
    ys, dxs, dws = (np.stack(each) for each in zip(*steps, strict=True))
    assert error(ys[0, rows], x @ w) < (2**-7 if ON_GPU else 1e-5)
    for draws, exact in ((dxs[:, rows], dy @ w.T), (dws[:, group], x.T @ dy)):
        assert 0.08 < error(draws[0], exact) < 0.15
        assert error(draws.mean(0), exact) < 0.16 / len(KEYS) ** 0.5


def test_the_mean_gradients_of_a_dense_layer_converge():
    x, w, dy = draw((150, 72), (72, 136), (150, 136))
    step = jax.jit(lambda key: step_of(layer_of(ACCURATE, key))(x, w, dy))
    assert_converges(map(step, KEYS), x, w, dy)


def test_the_mean_gradients_of_each_group_converge():
    sizes, (x, w, dy) = np.int32([140, 0, 90]), draw((240, 72), (3, 72, 104), (240, 104))
    x[140:] *= 64  # each group must have scales of its own
    x[230:] = dy[230:] = np.nan

    @jax.jit
    def step(key):
        own = QuantizerFactory.create_set(ACCURATE, key=key, precision="exact")
        return step_of(lambda x, w: grouped_dense(x, w, sizes, quantizer_set=own))(x, w, dy)

    steps = [step(key) for key in KEYS]
    assert not np.asarray(steps[0][2][1]).any()
    assert_converges(steps, x, w, dy, slice(140), 0)
    assert_converges(steps, x, w, dy, slice(140, 230), 2)


def test_a_flax_layer_has_the_same_bits_under_remat_and_needs_a_key():
    (x,) = draw((48, 64))
    with te.autocast(True, ACCURATE):
        variables = te.flax.DenseGeneral(32, use_bias=False).init(KEYS[0], x)

        def gradient(kind, rngs):
            def loss(variables):
                return jnp.square(kind(32, use_bias=False).apply(variables, x, rngs=rngs)).sum()

            return jax.jit(jax.grad(loss))(variables)

        kinds = te.flax.DenseGeneral, nn.remat(te.flax.DenseGeneral)
        plain, recomputed = (gradient(kind, {"sr_rng": KEYS[1]}) for kind in kinds)
        jax.tree.map(np.testing.assert_array_equal, plain, recomputed)
        with pytest.raises(ValueError, match=r"needs a key.*nvfp4_rotated_backward=False"):
            gradient(kinds[0], {})


def test_the_quantizer_that_rotates_casts_only_within_a_layer():
    with pytest.raises(ValueError, match="pass its set to dense"):
        QuantizerFactory.create_set(ACCURATE, key=KEYS[0]).dgrad.quantize(
            np.ones((16, 16), np.float32)
        )
