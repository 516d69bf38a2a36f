"""The casts against the golden vectors, and the jax.numpy reference against the core."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from golden import BLOCK_VARIANTS, FP8_VARIANTS
from jax_helpers import draw, error

from transformer_engine.common.spec import (
    FP8,
    FP8_BLOCK,
    MXFP8_E4M3,
    MXFP8_E5M2,
    NVFP4,
    NVFP4_ROTATED,
)
from transformer_engine.jax import kernels
from transformer_engine.jax.kernels.routes import use_backend
from transformer_engine.jax.quantize import QuantizeLayout, Quantizer, QuantizerFactory, ScalingMode

BOTH = QuantizeLayout.ROWWISE_COLWISE
# As outside the tests, since LLVM may fuse a product with a sum.
OPTIMIZED = {"xla_backend_optimization_level": 3, "xla_llvm_disable_expensive_passes": False}
VARIANTS = BLOCK_VARIANTS | {f"fp8.{name}": spec for name, spec in FP8_VARIANTS.items()}


@pytest.mark.parametrize("name", VARIANTS)
def test_golden_vectors(vectors, name):
    file, variant = name.split(".")
    inputs = {
        case: x
        for case, x in vectors["inputs"].items()
        if any(key.startswith(f"{case}.{variant}.") for key in vectors[file])
    }
    assert len(inputs) >= 2
    quantizer = Quantizer(VARIANTS[name], BOTH)
    for case, both in jax.jit(lambda xs: jax.tree.map(quantizer.quantize, xs))(inputs).items():
        checked = 0
        for side, copy in (
            ("", both.rowwise_tensor),
            ("row.", both.rowwise_tensor),
            ("col.", both.colwise_tensor),
        ):
            fields = {
                "data": copy.data,
                "scale": copy.scale_inv,
                "scale_inv": copy.scale_inv,
                "amax": copy.amax,
            }
            for field, got in fields.items():
                if (expected := vectors[file].get(f"{case}.{variant}.{side}{field}")) is not None:
                    padding = np.subtract(got.shape, expected.shape)
                    expected = np.pad(expected, [(0, size) for size in padding])
                    np.testing.assert_array_equal(got, expected, f"{case} {side}{field}")
                    checked += 1
        assert checked >= 2


def hard_inputs(dtype):
    """Ragged and heavy-tailed with a zero block; then also with a NaN and an infinity."""
    values, exponents = draw((150, 135), (150, 135))
    clean = values * np.exp(2 * exponents).clip(max=1e3)
    clean[:40, :40], clean[41, 3] = 0, -0.0
    dirty = clean.copy()
    dirty[50, 7], dirty[90, 100] = np.nan, -np.inf
    return clean.astype(dtype), dirty.astype(dtype)


@pytest.mark.parametrize(
    ("spec", "dtype"),
    [
        (MXFP8_E4M3, jnp.bfloat16),
        (MXFP8_E5M2._replace(layout="gemm", square=True, floor=True), jnp.float32),
        (MXFP8_E4M3._replace(layout="folded", keep_nonfinite=True), jnp.float16),
        (NVFP4._replace(square=True), jnp.float32),
        (
            NVFP4._replace(layout="gemm", hadamard=True, stochastic=True, keep_nonfinite=True),
            jnp.bfloat16,
        ),
        (NVFP4._replace(square=True).with_options("MSE"), jnp.bfloat16),
        (NVFP4._replace(layout="gemm", hadamard=True).with_options("MAE", True, True), jnp.float32),
        (NVFP4._replace(hadamard=True).with_options(searched=True), jnp.float32),
        (NVFP4.with_options(headroom=True, searched=True), jnp.float16),
        (FP8._replace(element="e5m2", keep_nonfinite=True), jnp.float32),
        (FP8_BLOCK._replace(layout="gemm"), jnp.bfloat16),
        (FP8_BLOCK._replace(square=True, power_of_two=False, epsilon=0.5), jnp.float16),
    ],
    ids=lambda value: getattr(value, "format", ""),
)
def test_the_reference_has_the_cores_bytes(spec, dtype):
    @partial(jax.jit, compiler_options=OPTIMIZED)
    def round_trip(x):
        both = Quantizer(spec, BOTH, jax.random.key(1)).quantize(x, dq_dtype=jnp.float32)
        return both, both.dequantize(), both.colwise_tensor.dequantize()

    for x in hard_inputs(dtype):
        ours = round_trip(x)
        with use_backend("reference"), jax.default_device(jax.devices("cpu")[0]):
            theirs = round_trip(x)
        jax.tree.map(np.testing.assert_array_equal, ours, theirs)


def test_the_rotated_reference_has_the_cores_bytes():
    @partial(jax.jit, compiler_options=OPTIMIZED)
    def cast(x, seed):
        sides = tuple(
            kernels.side_of(name, [n], 128) for name, n in zip("mn", x.shape, strict=True)
        )
        return kernels.quantize(x, sides, NVFP4_ROTATED.with_layout("gemm"), True, True, seed)

    seed = np.uint32([0x89ABCDEF, 0xFEDCBA98])
    for x in hard_inputs(np.float32):
        ours = cast(x, seed)
        with use_backend("reference"), jax.default_device(jax.devices("cpu")[0]):
            jax.tree.map(np.testing.assert_array_equal, ours, cast(x, seed))


def test_a_quantizer_describes_its_format_and_keeps_the_shape():
    quantizer = QuantizerFactory.create(scaling_mode=ScalingMode.NVFP4_1D_SCALING)
    assert (quantizer.block_length, quantizer.scale_dtype) == (16, jnp.float8_e4m3fn)
    assert quantizer.q_dtype == jnp.float4_e2m1fn
    mode = ScalingMode.MXFP8_1D_SCALING
    assert (mode.block_length, mode.get_scale_dtype()) == (32, jnp.float8_e8m0fnu)

    (x,) = draw((4, 50, 6, 16), dtype=jnp.bfloat16)
    tensor = quantizer.quantize(x, flatten_axis=-2)
    assert tensor.data.shape == (200, 48) and tensor.scaling_mode is ScalingMode.NVFP4_1D_SCALING
    assert tensor.dequantize().dtype == x.dtype and 0.09 < error(tensor.dequantize(), x) < 0.1
    assert quantizer.quantize(x[:0], is_colwise=True).dequantize().shape == (0, 50, 6, 16)


def test_stochastic_rounding_follows_its_key_and_averages_out():
    (x,) = draw((64, 64))

    def round_trip(key):
        mode = ScalingMode.NVFP4_1D_SCALING
        return QuantizerFactory.create(scaling_mode=mode, key=key).quantize(x).dequantize()

    draws = np.asarray(jax.vmap(lambda seed: round_trip(jax.random.key(seed)))(np.arange(64)))
    np.testing.assert_array_equal(round_trip(jax.random.PRNGKey(5)), draws[5])
    assert 0.12 < error(draws[0], x) < 0.15 and error(draws.mean(0), x) < 0.025


@pytest.mark.parametrize(
    ("words", "arguments"),
    [
        ("scaling_mode", {"scaling_mode": "mxfp8"}),
        ("q_dtype", {"q_dtype": jnp.float16}),
        ("element format", {"q_dtype": jnp.float4_e2m1fn}),
        ("q_dtype", {"q_dtype": "fp8"}),
        ("hadamard", {"use_rht": True}),
        ("key must be an array", {"key": 0}),
        ("key must be one key", {"key": np.zeros(2)}),
    ],
)
def test_bad_quantizers_are_refused(words, arguments):
    with pytest.raises((ValueError, TypeError, NotImplementedError), match=words):
        QuantizerFactory.create(**{"scaling_mode": ScalingMode.MXFP8_1D_SCALING} | arguments)


def test_bad_inputs_are_refused():
    quantize = Quantizer(MXFP8_E4M3).quantize
    with pytest.raises(TypeError, match="dtype of x is int32"):
        quantize(np.zeros((2, 2), np.int32))
    with pytest.raises(ValueError, match="flatten_axis"):
        quantize(np.zeros((2, 2), np.float32), flatten_axis=2)
    with pytest.raises(ValueError, match=r"2\^40"):
        jax.eval_shape(quantize, jax.ShapeDtypeStruct((2**21, 2**20), jnp.bfloat16))
