"""The Flax modules, and the example."""

import os
import re
import subprocess
import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.core import FrozenDict
from flax.traverse_util import flatten_dict
from folders import ROOT
from jax_helpers import RECIPES, assert_close, draw, error, step_of

import transformer_engine.jax as te
from transformer_engine.common.recipe import NVFP4BlockScaling
from transformer_engine.jax import flax as modules
from transformer_engine.jax.flax.positions import rotate

KEY = jax.random.key(0)
(X,) = draw((2, 12, 64))
PLAIN = {"hidden_dropout": 0, "attention_dropout": 0, "enable_relative_embedding": False}


def shapes_of(module, *inputs, **options):
    variables = jax.eval_shape(lambda: module.init(KEY, *inputs, **options))
    return {name: x.shape for name, x in flatten_dict(nn.unbox(variables), sep="/").items()}


def random_params(module, *inputs):
    """Drawn on the host, which spares compiling the initializers."""
    shapes, tree = jax.tree.flatten(nn.unbox(jax.eval_shape(module.init, KEY, *inputs)))
    return tree.unflatten(0.15 * x for x in draw(*(each.shape for each in shapes), seed=1))


def test_dense_general_is_flaxs():
    options = {"features": (3, 5), "axis": (1, -1)}
    ours, theirs = modules.DenseGeneral(**options), nn.DenseGeneral(**options)
    variables = jax.jit(ours.init)(KEY, X)
    assert_close(
        [variables["params"]["kernel"]], [jax.jit(theirs.init)(KEY, X)["params"]["kernel"]], 1e-6
    )
    variables = random_params(ours, X)
    expected = theirs.apply(variables, X)
    assert error(ours.apply(variables, X), expected) < 1e-6
    with te.autocast(True):
        assert 0.02 < error(ours.apply(variables, X), expected) < 0.06


@pytest.mark.parametrize("kind", ["layernorm", "rmsnorm"])
def test_norms_are_flaxs(kind):
    fused = modules.LayerNormDenseGeneral(
        7, layernorm_type=kind, return_layernorm_output=True, depth_scaling=2
    )
    params = random_params(fused, X)["params"]
    kernel = params.pop("kernel")
    theirs = nn.LayerNorm() if kind == "layernorm" else nn.RMSNorm()
    renamed = {name.removeprefix("ln_"): value for name, value in params.items()}
    expected = jax.jit(theirs.apply)({"params": renamed}, X)
    alone = jax.jit(modules.LayerNorm(layernorm_type=kind).apply)({"params": params}, X)
    both = jax.jit(fused.apply)({"params": params | {"kernel": kernel}}, X)
    assert_close((alone, *both), (expected, expected @ kernel / 2, expected), 1e-6)


@pytest.mark.parametrize(
    ("activations", "options", "function"),
    [
        (("squared_relu",), None, lambda a: a.clip(0) ** 2),
        (("quick_gelu", jnp.tanh), None, lambda a, b: a / (1 + np.exp(-1.702 * a)) * np.tanh(b)),
        (
            ("clamped_silu", "clamped_linear"),
            {"limit": 1.0, "alpha": 2.0},
            lambda a, b: a.clip(max=1) / (1 + np.exp(-2 * a.clip(max=1))) * (b.clip(-1, 1) + 1),
        ),
    ],
)
def test_activations(activations, options, function):
    mlp = modules.LayerNormMLP(40, False, activations=activations, activation_params=options)
    variables = random_params(mlp, X)
    params = variables["params"]
    expected = function(*np.einsum("bsk,kaf->absf", X, params["wi_kernel"])) @ params["wo_kernel"]
    y, normalized = jax.jit(mlp.apply)(variables, X)
    assert error(y, expected) < 1e-6 and normalized is None


def test_the_parameters_have_transformer_engines_names():
    layer = modules.TransformerLayer(
        64, 96, 4, 2, "rmsnorm", layer_type=modules.TransformerLayerType.DECODER
    )
    attention = {"query/scale": (64,), "query/kernel": (64, 64), "kv/kernel": (64, 2, 32)}
    attention["out/kernel"] = (64, 64)
    assert shapes_of(layer, X, X, deterministic=True) == {
        f"params/{block}/{name}": shape
        for block, own in (
            ("self_attention", attention),
            ("encoder_decoder_attention", attention),
            ("mlp", {"scale": (64,), "wi_kernel": (64, 1, 96), "wo_kernel": (96, 64)}),
            ("relpos_bias", {"rel_embedding": (4, 32)}),
        )
        for name, shape in own.items()
    }


def test_cross_attention_is_flaxs():
    (memory,) = draw((2, 20, 48))
    ours = modules.MultiHeadAttention(
        16,
        4,
        input_layernorm=False,
        attn_mask_type="padding",
        fuse_qkv_params=False,
        scale_attn_logits=True,
        transpose_batch_sequence=True,
    )
    hidden = np.arange(20) < np.array([3, 0])[:, None, None, None]  # padded on the left
    inputs = X.swapaxes(0, 1), memory.swapaxes(0, 1), hidden
    variables = random_params(ours, *inputs)
    params = {
        name: {"kernel": own["kernel"].reshape((4, 16, 64) if name == "out" else (-1, 4, 16))}
        for name, own in variables["params"].items()
    }
    theirs = nn.MultiHeadAttention(4, use_bias=False)
    expected = jax.jit(theirs.apply)({"params": params}, X, memory, mask=~hidden)
    assert error(jax.jit(ours.apply)(variables, *inputs)[0].swapaxes(0, 1), expected) < 1e-6


def test_self_attention_stays_itself_under_jit():
    attention = modules.MultiHeadAttention(16, 4, 2, scale_attn_logits=True)
    variables = random_params(attention, X)
    same_array = jax.jit(lambda x: attention.apply(variables, x, x))(X)[0]
    assert error(jax.jit(attention.apply)(variables, X)[0], same_array) < 1e-6
    assert error(jax.jit(attention.apply)(variables, X, X)[0], same_array) < 1e-6


def test_a_padding_mask_applies_under_the_default_mask_type():
    layer = modules.TransformerLayer(64, 32, 4, hidden_dropout=0, attention_dropout=0)
    variables = random_params(layer, X)
    apply = jax.jit(lambda x, mask: layer.apply(variables, x, None, mask))
    hidden = (jnp.arange(X.shape[1]) < 3)[None, None, None]
    assert error(apply(X, hidden)[:, 3:], apply(X[:, 3:], None)) < 1e-5


def test_initializers_may_box_their_kernels():
    def boxed(*names):
        return nn.with_partitioning(nn.initializers.ones, names)

    dense = modules.DenseGeneral((3, 5), boxed(None, "tp", None))
    kernel = jax.eval_shape(dense.init, KEY, X)["params"]["kernel"]
    assert (kernel.names, kernel.value.shape) == ((None, "tp", None), (64, 3, 5))
    attention = modules.MultiHeadAttention(16, 4, kernel_init=boxed())
    assert shapes_of(attention, X)["params/qkv/kernel"] == (64, 3, 64)


def test_initial_kernels_have_their_own_fan_in():
    attention = modules.MultiHeadAttention(16, 4)
    params = nn.unbox(jax.jit(lambda: attention.init(KEY, X, X))())["params"]
    deviations = np.asarray(params["qkv"]["kernel"]).std((0, 2))
    assert deviations == pytest.approx([1 / 32, 1 / 8, 1 / 8], rel=0.05)


@pytest.mark.parametrize("method", ["consecutive", "alternate"])
def test_rotary_embeddings_turn_pairs(method):
    (x,) = draw((1, 5, 2, 8))

    def pairs(x):
        return (
            x[..., ::2] + 1j * x[..., 1::2]
            if method == "consecutive"
            else x[..., :4] + 1j * x[..., 4:]
        )

    angles = np.arange(3, 8)[:, None, None] / 10000 ** (np.arange(4) / 4)
    turned = np.asarray(jax.jit(lambda x: rotate(x, 3, (1, 10000), method))(x))
    np.testing.assert_allclose(pairs(turned), pairs(x) * np.exp(1j * angles), rtol=1e-5)


def test_relative_positions_fall_into_t5s_buckets():
    def buckets(bidirectional):
        table = {"params": {"rel_embedding": np.arange(32.0)[None]}}
        module = modules.RelativePositionBiases(32, 128, 1)
        return np.asarray(jax.jit(lambda: module.apply(table, 200, 200, bidirectional))())[0, 0]

    distances = [0, 7, 8, 11, 12, 16, 64, 199]
    assert buckets(True)[distances, 0].tolist() == [0, 7, 8, 8, 9, 10, 14, 15]
    assert buckets(True)[0, distances].tolist() == [0, 23, 24, 24, 25, 26, 30, 31]
    assert buckets(False)[distances, 0].tolist() == [0, 7, 8, 11, 12, 16, 26, 31]
    assert not buckets(False)[0].any()


@pytest.mark.parametrize(
    ("dtype", "relative", "tolerance"), [(jnp.float32, True, 1e-5), (jnp.float16, False, 2e-3)]
)
def test_decoding_gives_the_causal_pass(dtype, relative, tolerance):
    options = PLAIN | {"enable_relative_embedding": relative, "enable_rotary_pos_emb": True}
    layer, x = (
        modules.TransformerLayer(
            64, 96, 4, 2, window_size=(6, 0), scale_attn_logits=True, **options
        ),
        X.astype(dtype),
    )
    params = random_params(layer, x)

    @jax.jit
    def decode(state, tokens):
        return layer.apply(params | state, tokens, decode=True, mutable="cache")

    expected, state = decode({}, x)
    for first in range(0, 12, 4):
        y, state = decode(state, x[:, first : first + 4])
        assert error(y, expected[:, first : first + 4]) < tolerance
    assert np.isnan(decode(state, x[:, :4])[0]).all()


def test_dropout_and_the_place_of_the_norms():
    layer = modules.TransformerLayer(
        64, 96, 4, drop_path=1, intermediate_dropout=0.5, output_layernorm=True
    )
    variables = jax.eval_shape(lambda: layer.init(KEY, X, deterministic=True))
    variables = jax.tree.map(lambda x: np.ones(x.shape, x.dtype), variables)
    assert "scale" not in variables["params"]["attention"]["qkv"]
    y = jax.jit(lambda: layer.apply(variables, X, rngs={"dropout": KEY}))()
    assert error(y, (X - X.mean(-1, keepdims=True)) / X.std(-1, keepdims=True) + 1) < 1e-6


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_a_scanned_stack_stays_near_fp32(dtype):
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x):
            return modules.TransformerLayer(64, 128, 2, scale_attn_logits=True, **PLAIN)(x), None

    rngs = {"params": True, "sr_rng": True}
    stack = nn.scan(
        nn.remat(Block),
        variable_axes={"params": 0},
        split_rngs=rngs,
        length=2,
        metadata_params={nn.PARTITION_NAME: None},
    )()
    variables, (dy,) = random_params(stack, X), draw(X.shape, seed=2)
    step = jax.jit(step_of(lambda *inputs: stack.apply(*inputs, rngs={"sr_rng": KEY})[0]))
    expected = step(variables, X, dy)
    # Eight products lie on a gradient's way, and their errors add as independent ones do.
    recipe, one = (RECIPES["mxfp8"], 0.038) if dtype is jnp.float16 else (NVFP4BlockScaling(), 0.17)
    with te.autocast(True, recipe):
        results = step(variables, X.astype(dtype), dy.astype(dtype))
    assert results[0].dtype == dtype and error(results[0], expected[0]) > 0.02 * one
    assert_close(results, expected, 8**0.5 * one)


def test_a_decoder_layer_is_its_three_branches():
    """With the sequence first, and each branch added to its norm's output."""
    shared = {"transpose_batch_sequence": True, "scale_attn_logits": True}
    layer = modules.TransformerLayer(
        64,
        96,
        4,
        layer_type=modules.TransformerLayerType.DECODER,
        apply_residual_connection_post_layernorm=True,
        **PLAIN | shared,
    )
    x, memory = draw((12, 2, 64), (5, 2, 48))
    hidden = np.arange(5) >= 3
    params = random_params(layer, x, memory)["params"]

    def branches(x):
        for name, mask_type, inputs in (
            ("self_attention", "causal", ()),
            ("encoder_decoder_attention", "no_mask", (memory[:3],)),
        ):
            attention = modules.MultiHeadAttention(
                16, 4, attn_mask_type=mask_type, return_layernorm_output=True, **shared
            )
            x = sum(attention.apply({"params": params[name]}, x, *inputs))
        mlp = modules.LayerNormMLP(96, return_layernorm_output=True)
        return sum(mlp.apply({"params": params["mlp"]}, x))

    y = jax.jit(layer.apply)({"params": params}, x, memory, None, hidden)
    assert error(y, jax.jit(branches)(x)) < 1e-6


def test_packed_segments_give_what_each_gives_alone():
    options = PLAIN | {"enable_rotary_pos_emb": True, "scale_attn_logits": True}
    layer = modules.TransformerLayer(64, 96, 4, max_segments_per_seq=2, **options)
    variables, apply = random_params(layer, X), jax.jit(layer.apply)
    ids = te.SequenceDescriptor.from_segment_ids_and_pos(np.tile(np.repeat([1, 2], 6), (2, 1)))
    alone = apply(variables, X.reshape(4, 6, 64))
    assert error(apply(variables, X, attention_mask=ids), alone.reshape(X.shape)) < 1e-5


def test_update_collections():
    merged = te.update_collections({"a": 1}, FrozenDict({"a": 0, "b": 2}))
    assert merged == FrozenDict({"a": 1, "b": 2}) and isinstance(merged, FrozenDict)


def test_the_example_learns_without_pytorch(tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError('PyTorch is not installed')")
    command = [sys.executable, ROOT / "examples/train_lm/with_jax.py", "--steps", "40"]
    command += ["--precisions", "nvfp4", "--width", "64", "--layers", "1", "--context", "16"]
    paths = os.pathsep.join(filter(None, (str(tmp_path), str(ROOT), os.environ.get("PYTHONPATH"))))
    output = subprocess.check_output(command, text=True, env=os.environ | {"PYTHONPATH": paths})
    # Guessing among 256 bytes loses 5.5.
    assert float(re.search(r"nvfp4 +validation loss (\S+)", output)[1]) < 3.6
